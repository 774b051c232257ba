//! A root daemon paces the disk of a session that writes at full speed.

use std::fs;

use crate::harness::*;

#[tokio::test]
async fn as_root_a_heavy_writer_waits_for_its_own_data_and_leaves_its_device_as_it_was() {
    let mut daemon = Daemon::start(ENABLED).await;
    let (heavy, quiet) = (daemon.open("heavy").await, daemon.open("quiet").await);
    let queue_of = async |workspace: &Workspace| {
        let device = workspace.sh("stat -c %Hd:%Ld .").await;
        format!("/sys/dev/block/{}/queue/nr_requests", device.trim())
    };
    let (heavy_queue, quiet_queue) = (queue_of(&heavy).await, queue_of(&quiet).await);
    let is_narrow = |queue: &str| fs::read_to_string(queue).unwrap() == "4\n";

    let writing = "echo on; while :; do dd if=/dev/zero of=file bs=1M count=64 conv=fsync 2>/dev/null; done";
    let writing = heavy.start(within(200.0, writing)).await.printed("on").await;
    until("its queue is narrow", async || is_narrow(&heavy_queue)).await;
    assert!(!is_narrow(&quiet_queue));
    daemon.api.cancel(&writing.call).await;
    heavy.sh("echo kept >file").await;

    daemon.stop(nix::sys::signal::Signal::SIGTERM).await;
    until("the device is as it was", async || !is_narrow(&heavy_queue)).await;
}
