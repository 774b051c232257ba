//! The daemon's parsers, taken from its source, since its library keeps them private.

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
#[path = "../../src/sys/mod.rs"]
pub mod sys;
