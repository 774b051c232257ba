"""Random concurrent work under dropped connections and `kill -9`. See docs/testing.md."""
