//! Who is asking.

/// An authenticated principal.
#[derive(Clone, Debug)]
pub struct Caller {
    pub principal: String,
}

impl Caller {
    /// Root or the daemon's own user, on the Unix socket.
    pub fn local(uid: u32) -> Self {
        Self { principal: format!("uid:{uid}") }
    }
}
