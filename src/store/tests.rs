//! Every query, on SQLite or, where `SANDBOXD_TEST_DATABASE` has the URL of a server, on a new database of PostgreSQL.

use futures::TryStreamExt;
use sqlx::{AssertSqlSafe, Connection, Executor};

use super::{Durability, EntryChanges, SideEffects, Store, migrate::TABLES, migrations};
use crate::model::*;

const LATER: Timestamp = Timestamp(i64::MAX);

async fn store() -> (Store, tempfile::TempDir) {
    let dir = tempfile::tempdir().unwrap();
    let Ok(server) = std::env::var("SANDBOXD_TEST_DATABASE") else {
        return (Store::open(&dir.path().join("database")).await.unwrap(), dir);
    };
    let name = format!("t{}", uuid::Uuid::new_v4().simple());
    let mut url = url::Url::parse(&server).unwrap();
    let mut admin = sqlx::PgConnection::connect(&server).await.unwrap();
    admin.execute(AssertSqlSafe(format!("CREATE DATABASE {name}"))).await.unwrap();
    url.set_path(&name);
    (Store::connect(&url).await.unwrap(), dir)
}

fn change(action: &str) -> Change {
    Change::new(Some(&Name::default()), "test", action, "with a \0")
}

fn page(size: usize) -> Page {
    Page { size, before: None }
}

fn session(conversation: &str) -> SessionRecord {
    let key = SessionKey { org: Name::default(), conversation: conversation.parse().unwrap() };
    let owner = Provenance { session_id: Id::generate(), key, user: Name::default(), agent: Name::default() };
    SessionRecord::new(owner, Name::default(), Name::default(), HOST_IMAGE.into())
}

fn call(session: &SessionRecord) -> ToolCall {
    ToolCall::new(session, "test".into(), ResetRequest.into(), None, Digest::of(b""))
}

#[tokio::test]
async fn a_session_is_made_once_saved_found_and_buried() {
    let (store, _dir) = store().await;
    let mut record = session("a \0 b");
    store.create_session(&record, change("opened")).await.unwrap();
    assert!(store.create_session(&session("a \0 b"), change("opened")).await.unwrap_err().recoverable());
    assert_eq!(store.sessions_to_forget(LATER).await.unwrap().len(), 1);
    record.state = SessionState::Live;
    record.storage = Some(WorkspaceStorage::Disk);
    store.save_session(&record, None, None, Durability::Soon).await.unwrap();
    assert_eq!(store.session(&record.key).await.unwrap().unwrap().state, SessionState::Live);
    let filter = SessionFilter { agents: vec![Name::default()], state: Some(SessionState::Live), ..Default::default() };
    for found in [
        store.sessions_to_recover().await,
        store.sessions_to_erase(LATER).await,
        store.list_sessions(&filter, &page(9)).await,
        store.sessions_in_scope(&Name::default(), &Name::default()).await,
    ] {
        assert_eq!(found.unwrap().len(), 1);
    }
    assert_eq!(store.image_uses(None).await.unwrap()[HOST_IMAGE], 1);

    store.delete_conversation(&record.key, change("deleted")).await.unwrap();
    assert!(store.is_deleted(&record.key).await.unwrap() && store.session_ids().await.unwrap().is_empty());
    assert!(store.save_session(&record, None, None, Durability::Soon).await.is_err(), "a late save revives nothing");
    assert!(store.create_session(&record, change("opened")).await.is_err());
    store.expire_remains(LATER).await.unwrap();
    assert!(!store.is_deleted(&record.key).await.unwrap());
}

#[tokio::test]
async fn a_review_finds_the_entries_of_its_own_moment_until_they_expire() {
    let (store, _dir) = store().await;
    let record = session("c");
    let id = WorkspaceId::of_session(&record);
    let at = |position| WorkspaceHead { position, revision: Digest::of_value(&position), ..WorkspaceHead::new(&id) };
    let entry = |number, path: &str, marks: &[FileMark]| {
        let file = FileInfo { path: path.into(), marks: marks.into(), ..FileInfo::default() };
        Entry { number, file, written_in: number, written_digest: None }
    };
    let added = vec![entry(1, "/a", &[]), entry(2, "/b", &[]), entry(3, "/named", &[])];
    let first = EntryChanges { added, replaces_staged_files: true, ..Default::default() };
    assert!(store.save_workspace(&id, &at(3), &first).await.is_err(), "there is no session yet");
    store.create_session(&record, change("opened")).await.unwrap();
    assert_eq!(store.revision(&id).await, Ok(id.first_revision()));
    store.save_workspace(&id, &at(3), &first).await.unwrap();
    let second = EntryChanges {
        added: vec![entry(4, "/a", &[FileMark::Removed]), entry(5, "/unseen", &[])],
        ended: vec![1],
        deleted: vec![5],
        ..Default::default()
    };
    store.save_workspace(&id, &at(5), &second).await.unwrap();
    assert_eq!(store.revision(&id).await, Ok(store.workspace_head(&id).await.unwrap().unwrap().revision));

    let listed = async |position, approved_position| {
        let revision = id.first_revision();
        let named_entries = vec![3];
        let reviewed = ReviewedWorkspace {
            revision,
            position,
            approved_position,
            first_position: position,
            named_count: 1,
            named_entries,
            leading_count: 0,
        };
        let files = store.reviewed_files(&id, &reviewed, 0, 9).await.unwrap();
        files.into_iter().map(|file| file.path).collect::<Vec<_>>().join(" ")
    };
    assert_eq!([listed(3, 0).await, listed(5, 3).await, listed(5, 5).await], ["/b /a", "/a /b", "/b"]);
    assert_eq!(store.describe_reset(&record, ResetCause::Requested).await.unwrap().lost_files, ["/b", "/named"]);
    store.expire_workspace_records(LATER).await.unwrap();
    assert_eq!(listed(3, 0).await, "/b");
    store.reset_session(&record, change("reset")).await.unwrap();
    assert_eq!(listed(3, 0).await, "/b");
    store.expire_workspace_records(LATER).await.unwrap();
    assert_eq!(listed(3, 0).await, "");
}

#[tokio::test]
async fn a_call_is_stored_with_all_that_comes_along_and_goes_with_it() {
    let (store, _dir) = store().await;
    let record = session("c");
    let mut first = call(&record);
    let second = call(&record);
    store.save_call(&second, &SideEffects::default()).await.unwrap();
    first.set_files(vec![FileInfo::default()]);
    first.finish(Outcome::Succeeded);
    let id = Id::generate();
    let sha256 = Digest::of(b"");
    let call_id = first.id.clone();
    let (path, media_type, created_at) = Default::default();
    let effects = SideEffects {
        files: true,
        artifacts: vec![Artifact { id: id.clone(), path, size: 0, sha256, media_type, call_id, created_at }],
        denials: vec![
            Denial {
                host: "a\0".into(),
                port: 1,
                reason: DenialReason::Denied,
                count: 2,
                ask: None,
                is_uncertain: false
            };
            2
        ],
        notices: vec![Notice { id: Id::generate(), webhook: "w".into(), body: "b".into(), attempts: 0 }],
        ..SideEffects::default()
    };
    store.save_call(&first, &effects).await.unwrap();

    assert_eq!(store.call_for_request(&record.id, &first.request_id).await.unwrap().unwrap().files.len(), 1);
    assert_eq!(store.unfinished_calls("").await.unwrap()[0].id, second.id);
    for (oldest_first, expected) in [(false, &second.id), (true, &first.id)] {
        let filter = CallFilter {
            oldest_first,
            since: Some(Timestamp(1)),
            function: Some(FunctionName::ResetWorkspace),
            ..Default::default()
        };
        let (calls, more) = store.list_calls(&filter, &page(1)).await.unwrap();
        assert_eq!((&calls[0].id, more), (expected, true));
    }
    let denied = store.denied_hosts(&Some(Name::default()), Timestamp(0), None, 0..9).await.unwrap();
    assert_eq!((denied.len(), denied[0].attempts), (1, 4));
    assert!(store.artifact(&record.id, &id).await.unwrap().is_some());
    assert_eq!(store.publisher(&record.key).await.unwrap().unwrap().session_id, record.id);

    let notice = store.claim_notices("w", 9, LATER).await.unwrap().remove(0);
    assert!(store.claim_notices("w", 9, LATER).await.unwrap().is_empty());
    store.settle_notices(&[(notice.id, Some(Timestamp(0)))]).await.unwrap();
    assert_eq!(store.claim_notices("w", 9, LATER).await.unwrap()[0].attempts, 2);
    assert_eq!(
        [store.expire_notices(Timestamp(0), 1).await, store.expire_notices(Timestamp(0), 0).await],
        [Ok(0), Ok(1)]
    );

    assert_eq!(store.expire_calls(LATER).await.unwrap().len(), 1);
    assert!(store.denied_hosts(&None, Timestamp(0), None, 0..9).await.unwrap().is_empty());
    assert_eq!(store.artifacts_in(&record.key).await.unwrap().len(), 1);
    store.purge_conversation(&record.key, change("purged")).await.unwrap();
    assert!(store.artifacts_in(&record.key).await.unwrap().is_empty());
    assert!(store.call(&second.id).await.unwrap().is_none());
}

#[tokio::test]
async fn a_call_that_was_given_up_cannot_be_written_by_its_old_node() {
    let (store, _dir) = store().await;
    let mut record = call(&session("c"));
    store.save_call(&record, &SideEffects::default()).await.unwrap();
    record.finish(Outcome::Interrupted);
    store.abandon_call(&record, &SideEffects::default()).await.unwrap();
    record.finish(Outcome::Succeeded);
    assert!(store.save_call(&record, &SideEffects::default()).await.is_err());
    assert_eq!(store.call(&record.id).await.unwrap().unwrap().outcome, Some(Outcome::Interrupted));
}

#[tokio::test]
async fn entries_written_at_once_form_one_chain_which_pruning_keeps() {
    let (store, _dir) = store().await;
    futures::future::try_join_all((0..40).map(|_| store.audit(change("tested")))).await.unwrap();
    let entries: Vec<_> = store.whole_audit().try_collect().await.unwrap();
    assert_eq!(entries.len(), 40);
    assert!(entries.windows(2).all(|pair| pair[1].previous == pair[0].hash && pair[1].due_hash() == pair[1].hash));
    store.prune_audit(LATER, LATER).await.unwrap();
    let (left, _) = store.list_audit(&AuditFilter::default(), true, Some(0), 99).await.unwrap();
    assert_eq!((left.len(), &left[0].change.subject), (1, &entries[39].head()));
}

#[tokio::test]
async fn a_token_is_found_by_its_secret_and_a_link_is_taken_once() {
    let (store, _dir) = store().await;
    let secret = Digest::of(b"secret");
    let id = Id::generate();
    let principal = Name::default();
    let role = Role::Admin;
    let mut token = Token {
        id,
        principal,
        role,
        org: None,
        agents: Vec::new(),
        user: None,
        conversation: None,
        made_by: None,
        created_at: LATER,
        expires_at: LATER,
        revoked_at: None,
    };
    store.add_token(&token, secret, None, change("created")).await.unwrap();
    token.revoked_at = Some(Timestamp(1));
    store.revoke_token(&token, change("revoked")).await.unwrap();
    assert_eq!(store.token_for(secret).await.unwrap().unwrap().revoked_at, token.revoked_at);
    assert_eq!(store.list_tokens(&None, &page(9)).await.unwrap().len(), 1);

    store.add_sign_in(secret, &Vouched { principal: "p".into(), token: None }, LATER, change("linked")).await.unwrap();
    assert!(store.sign_in(secret).await.unwrap().is_some() && store.take_sign_in(secret).await.unwrap().is_some());
    assert!(store.take_sign_in(secret).await.unwrap().is_none());
}

#[tokio::test]
async fn saving_an_agent_or_the_settings_again_replaces_them() {
    let (store, _dir) = store().await;
    for drifted in [false, true] {
        store.save_agent(&Agent { drifted, ..Agent::default() }, change("reported")).await.unwrap();
        store.save_settings(&[("key".into(), drifted.to_string())].into(), vec![change("changed")]).await.unwrap();
    }
    assert_eq!(store.agents().await.unwrap().iter().map(|agent| agent.drifted).collect::<Vec<_>>(), [true]);
    assert_eq!(store.settings().await.unwrap()["key"], "true");
}

#[test]
fn a_move_leaves_out_no_table_that_one_daemon_fills() {
    let schema = migrations(false).into_iter().flat_map(|(_, sql)| sql.lines());
    let tables = schema.filter_map(|line| line.strip_prefix("CREATE TABLE ")?.strip_suffix(" ("));
    assert_eq!(tables.filter(|table| !TABLES.contains(table)).collect::<Vec<_>>(), ["nodes", "locks"]);
}
