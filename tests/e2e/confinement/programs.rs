//! Large programs that are fussy about their surroundings.

use crate::harness::*;

#[tokio::test]
async fn headless_chromium_renders_a_page() {
    let daemon = Daemon::start(ENABLED).await;
    let workspace = daemon.open("c").await;
    workspace.put("page.html", "<p id=p></p><script>p.textContent = 6 * 7</script>").await.unwrap();
    // Its own sandbox needs namespaces, which no command may make.
    let chromium = "chromium --headless --no-sandbox --disable-gpu --disable-background-networking";
    assert!(workspace.sh(&format!("{chromium} --dump-dom page.html")).await.contains("<p id=\"p\">42</p>"));
    assert_eq!(
        workspace
            .sh(&format!("{chromium} --screenshot=shot.png page.html >/dev/null; head -c4 shot.png | tail -c3"))
            .await,
        "PNG"
    );
}

#[tokio::test]
async fn node_and_the_jvm_size_their_heaps_within_the_memory_limit() {
    let daemon = Daemon::start(&format!("profiles.default.limits.memory = '512MiB'\n{ENABLED}")).await;
    let workspace = daemon.open("c").await;
    for line in [
        "node -p 'v8.getHeapStatistics().heap_size_limit'",
        "java -XX:+PrintFlagsFinal -version | awk '$2 == \"MaxHeapSize\" { print $4 }'",
    ] {
        let heap: u64 = workspace.sh(line).await.trim().parse().unwrap();
        assert!((32 << 20..512 << 20).contains(&heap), "{line}: {heap}");
    }
}
