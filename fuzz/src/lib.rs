//! The daemon's parsers, taken from its source, since its library keeps them private.

#[path = "../../src/mcp/coerce.rs"]
pub mod coerce;
#[path = "../../src/e2b/body.rs"]
pub mod e2b_body;
#[path = "../../src/e2b/inside/command.rs"]
pub mod e2b_command;
#[path = "../../src/supervisor/gate/rehearsals/git_index.rs"]
pub mod git_index;
#[path = "../../src/proxy/headers.rs"]
pub mod headers;
#[path = "../../src/images/layer.rs"]
pub mod layer;
#[path = "../../src/model/mod.rs"]
pub mod model;
#[path = "../../src/policy/mod.rs"]
pub mod policy;
#[path = "../../src/sandbox"]
pub mod sandbox {
    pub mod channel;
    pub mod disk;
    pub mod disk_image;
    pub mod disk_thread;
    pub mod fault;
    pub mod protocol;
    pub mod tree;
    pub mod write_queue;
}
#[path = "../../src/egress/sniff.rs"]
pub mod sniff;
#[path = "../../src/egress/syn.rs"]
pub mod syn;
#[path = "../../src/sys/mod.rs"]
pub mod sys;
#[path = "../../src/console/table.rs"]
pub mod table;
#[path = "../../src/sandbox/inside/workbook.rs"]
pub mod workbook;

// What those files use of parts that parse nothing, and that would bring the whole daemon with them.

pub mod client {
    pub struct Failure;

    impl Failure {
        pub fn invalid(why: impl std::fmt::Display) -> anyhow::Error {
            anyhow::anyhow!("{why}")
        }
    }
}

pub mod listing {
    pub fn mark(cell: &str, _is_flagged: bool) -> String {
        cell.into()
    }
}

pub mod problem {
    pub type Answer<T> = Result<T, Problem>;

    #[derive(Debug)]
    pub struct Problem(String);

    pub enum Kind {
        Invalid,
    }

    impl Kind {
        pub fn because(self, message: impl std::fmt::Display) -> Problem {
            Problem(message.to_string())
        }
    }

    impl Problem {
        pub fn in_connect(&self) -> &str {
            &self.0
        }
    }
}

pub mod proto {
    #[derive(Default)]
    pub struct Command {
        pub shell: String,
        pub argv: Vec<String>,
        pub cwd: String,
        pub env: std::collections::HashMap<String, String>,
    }
}

pub mod resources {
    pub type Permit = ();
    pub type Tenant = ();

    pub struct Resources {
        pub messages: Messages,
    }

    pub struct Messages;

    impl Messages {
        pub async fn room_to_arrive(&self, _: &Tenant, _size: usize) -> crate::problem::Answer<Option<Permit>> {
            Ok(None)
        }
    }
}

pub mod text {
    pub type Text = String;

    pub trait Show: ToString {
        fn in_lines(&self) -> Text {
            self.to_string()
        }
    }

    impl Show for String {}
}
