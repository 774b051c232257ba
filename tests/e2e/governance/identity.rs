//! Tokens, roles, and organizations that cannot see each other.

use std::collections::BTreeSet;

use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, Value};
use tonic::{
    Status,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest, server_reflection_response::MessageResponse,
};

use crate::harness::*;

/// Who may call what, stated apart from the daemon's own table: (r)untime, a(p)prover, (o)perator, (a)dmin,
/// (d)elegator, (s)ession, (v)isitor.
const EXPECTED: &[(&str, &str)] = &[
    ("r", "OpenSession UpdateSession CreateSessionToken PublishFiles RequestHost CreateSnapshot ForkSession"),
    ("rs", "StageFiles ReadFile ListFiles WatchFiles TakeFileEvents MoveFile RemoveFile"),
    ("rs", "RunCommand WriteStdin SignalCommand ResizeTerminal"),
    ("rsv", "ForwardPort"),
    ("ro", "ListSnapshots RestoreSnapshot DeleteSnapshot"),
    ("ro", "ListSessions ListArtifacts ReadArtifact ResetWorkspace DeleteConversation Reconcile"),
    ("ros", "GetSession CancelToolCall"),
    ("rpo", "WatchPending ListGrants"),
    ("rpos", "GetToolCall ListToolCalls WatchToolCall"),
    ("po", "RevokeGrant"),
    ("ro", "CreateLink ListLinks RevokeLink"),
    ("p", "ReadReviewFile RehearseToolCall ApproveToolCall RejectToolCall"),
    ("o", "ReviewAgent ListConnections AcceptTool TestTool"),
    ("r", "ListFunctions CallTool"),
    ("rpoadsv", "GetIdentity"),
    ("poad", "CreateSignInLink"),
    ("oad", "CreateToken"),
    ("roa", "ExplainPolicy"),
    ("oa", "GetImage ListImages ListTokens RevokeToken ListAgents ListAuditEntries VerifyAudit"),
    ("a", "ImportImage ApproveImage RetireImage ReloadConfig Drain ListNodes"),
];
/// These are about the host, and take nothing that belongs to an organization.
const HOST_WIDE: &[&str] = &["GetImage", "ListImages", "VerifyAudit", "GetIdentity"];

/// Passes messages through as bytes.
#[derive(Clone, Copy)]
struct Raw;

impl Codec for Raw {
    type Encode = Vec<u8>;
    type Decode = ();
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Raw {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, item: Vec<u8>, buffer: &mut EncodeBuf) -> Result<(), Status> {
        bytes::BufMut::put_slice(buffer, &item);
        Ok(())
    }
}

impl Decoder for Raw {
    type Item = ();
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf) -> Result<Option<()>, Status> {
        bytes::Buf::advance(buffer, bytes::Buf::remaining(buffer));
        Ok(Some(()))
    }
}

/// The reason for which an RPC is refused at once. Empty if it is not.
async fn send(api: &Api, path: &str, message: Vec<u8>) -> String {
    let mut client = tonic::client::Grpc::new(api.channel());
    client.ready().await.unwrap();
    match client.server_streaming(tonic::Request::new(message), path.parse().unwrap(), Raw).await {
        Ok(_) => String::new(),
        refused => reason(refused),
    }
}

/// The path and request type of every RPC that reflection lists.
async fn every_rpc(api: &Api) -> Vec<(String, MessageDescriptor)> {
    let request = ServerReflectionRequest {
        host: String::new(),
        message_request: Some(MessageRequest::ListServices(String::new())),
    };
    let answers =
        ServerReflectionClient::new(api.channel()).server_reflection_info(futures::stream::iter([request])).await;
    let answer = answers.unwrap().into_inner().message().await.unwrap().unwrap().message_response;
    let Some(MessageResponse::ListServicesResponse(listed)) = answer else { panic!("{answer:?}") };
    let pool = DescriptorPool::decode(DESCRIPTORS).unwrap();
    let ours = listed.service.iter().filter(|service| !service.name.starts_with("grpc."));
    let methods = ours.flat_map(|it| pool.get_service_by_name(&it.name).unwrap().methods().collect::<Vec<_>>());
    methods.map(|it| (format!("/{}/{}", it.parent_service().full_name(), it.name()), it.input())).collect()
}

/// A request that names the objects of the organization "acme" in each field that can.
fn aimed_at_acme(kind: MessageDescriptor, id: &str) -> DynamicMessage {
    let mut message = DynamicMessage::new(kind.clone());
    for field in kind.fields() {
        let value = match field.name() {
            "org" => Value::String("acme".into()),
            "name" if kind.name().contains("Snapshot") => Value::String("c".into()),
            "conversation" | "new_conversation" | "principal" => Value::String("c".into()),
            "host" if kind.name() == "RequestHostRequest" => Value::String("a.test".into()),
            "path" if kind.name() == "ReadReviewFileRequest" => Value::String("/workspace/file".into()),
            "id" => Value::String(id.into()),
            "digest" => Value::String("0".repeat(64)),
            "role" => Value::EnumNumber(Role::Runtime.into()),
            "signal" | "rows" | "columns" | "port" => Value::U32(1),
            "session" | "as_of" | "size" => {
                Value::Message(aimed_at_acme(field.kind().as_message().unwrap().clone(), id))
            }
            _ => continue,
        };
        message.set_field(&field, value);
    }
    message
}

#[tokio::test]
async fn every_rpc_refuses_no_token_each_wrong_role_and_another_organization() {
    let daemon = Daemon::start_with_tls("").await;
    let workspace = daemon.api.open(opening("acme", "", "", "c")).await.unwrap();
    let grant = workspace.granted(&daemon.api, &["prefix:ls"]).await.remove(0);
    let pending = workspace.ask("true").await.call;
    let victim = daemon.words("--json tokens create v --role runtime --org acme").await.json()["token"]["id"].clone();
    let mut tokens = Vec::new();
    for (letter, role) in [
        ('r', "runtime --org rival"),
        ('p', "approver --org rival"),
        ('o', "operator --org rival"),
        ('a', "admin"),
        ('d', "delegator --org rival"),
    ] {
        tokens.push((letter, daemon.over_tls().with(&daemon.token(&format!("someone --role {role}")).await)));
    }
    let nobody = daemon.over_tls();
    let impostor = daemon.api.with(&format!("sbxd_{}", "0".repeat(64)));

    let mut seen = BTreeSet::new();
    for (path, kind) in every_rpc(&daemon.api).await {
        let name = path.rsplit('/').next().unwrap().to_owned();
        let listed = EXPECTED.iter().find(|(_, names)| names.split_whitespace().any(|own| own == name));
        let (roles, _) = listed.unwrap_or_else(|| panic!("say here who may call {name}"));
        let id = match &*name {
            "RevokeToken" => victim.as_str().unwrap(),
            "RevokeGrant" => &grant.id,
            _ => &pending.id,
        };
        for api in [&nobody, &impostor] {
            assert_eq!(send(api, &path, Vec::new()).await, "UNAUTHENTICATED", "{name}");
        }
        for (letter, api) in &tokens {
            let is_foreign = *letter != 'a' && !HOST_WIDE.contains(&&*name);
            let message = if is_foreign { aimed_at_acme(kind.clone(), id).encode_to_vec() } else { Vec::new() };
            match (roles.contains(*letter), send(api, &path, message).await) {
                (false, reason) => assert_eq!(reason, "PERMISSION_DENIED", "{name} as {letter}"),
                (true, reason) if is_foreign => assert!(reason.ends_with("NOT_FOUND"), "{name} as {letter}: {reason}"),
                (true, reason) => {
                    assert!(!matches!(&*reason, "PERMISSION_DENIED" | "UNAUTHENTICATED"), "{name} as {letter}")
                }
            }
        }
        seen.insert(name);
    }
    assert_eq!(seen, EXPECTED.iter().flat_map(|(_, names)| names.split_whitespace().map(String::from)).collect());
    assert_eq!(daemon.api.call(&pending.id).await.state(), CallState::Pending);
}

#[tokio::test]
async fn no_rpc_lets_a_session_s_token_reach_another_session_of_its_runtime() {
    let daemon = Daemon::start("").await;
    let runtime = daemon.api.with(&daemon.token("runtime --role runtime --org acme").await);
    let pending = runtime.open(opening("", "", "", "c")).await.unwrap().ask("true").await.call;
    let own = runtime.open(opening("", "", "", "own")).await.unwrap();
    let own_call = own.ask("true").await.call;
    let make = async |conversation: &str, secret: &str, ports_only| {
        let (conversation, secret) = (conversation.into(), secret.into());
        runtime
            .sandbox()
            .create_session_token(CreateSessionTokenRequest { org: String::new(), conversation, secret, ports_only })
            .await
    };
    for letter in ['s', 'v'] {
        let secret = format!("sbxd_{}", sha256(&[letter as u8]));
        make("own", &secret, letter == 'v').await.unwrap();
        assert_eq!(reason(make("c", &secret, letter == 'v').await), "INVALID_ARGUMENT");
        let api = daemon.api.with(&secret);
        for (path, kind) in every_rpc(&daemon.api).await {
            let name = path.rsplit('/').next().unwrap();
            let (roles, _) = EXPECTED.iter().find(|(_, names)| names.split(' ').any(|own| own == name)).unwrap();
            let reason = send(&api, &path, aimed_at_acme(kind, &pending.id).encode_to_vec()).await;
            match name {
                _ if !roles.contains(letter) => assert_eq!(reason, "PERMISSION_DENIED", "{name} as {letter}"),
                "GetIdentity" | "ListToolCalls" => assert_eq!(reason, ""),
                _ => assert!(reason.ends_with("NOT_FOUND"), "{name} as {letter}: {reason}"),
            }
        }
    }
    let session = daemon.api.with(&format!("sbxd_{}", sha256(b"s")));
    assert_eq!(
        session.records(ListToolCallsRequest::default()).await.into_iter().map(|call| call.id).collect::<Vec<_>>(),
        [own_call.id]
    );
    assert_eq!(daemon.words("--json tokens list --org acme").await.json().as_array().unwrap().len(), 1);
    own.delete(false).await;
    assert_eq!(reason(session.admin().get_identity(GetIdentityRequest {}).await), "UNAUTHENTICATED");
}

/// The conversation is Bo's. One token is for Ada, and the other for another conversation of Bo's.
#[tokio::test]
async fn no_rpc_gives_a_user_anothers_call_file_output_grant_or_stream() {
    let daemon = Daemon::start("orgs.acme.self_approval = ['run_command', 'stage_files']").await;
    let open = async |user, conversation| daemon.api.open(opening("acme", "", user, conversation)).await.unwrap();
    let theirs = open("bo", "c").await;
    theirs.put("file", "private").await.unwrap();
    let grant = theirs.granted(&daemon.api, &["prefix:cat"]).await.remove(0);
    let with_output = theirs.run("cat file").await.call;
    let pending = theirs.ask("wc file").await.call;

    for (limits, user) in [("--user ada", "ada"), ("--user bo -c bo", "bo")] {
        let api = daemon.api.with(&daemon.token(&format!("someone --role approver --org acme {limits}")).await);
        for (path, kind) in every_rpc(&daemon.api).await {
            let name = path.rsplit('/').next().unwrap();
            let (roles, _) = EXPECTED.iter().find(|(_, names)| names.split(' ').any(|own| own == name)).unwrap();
            for id in [&pending.id, &with_output.id, &grant.id] {
                let refusal = send(&api, &path, aimed_at_acme(kind.clone(), id).encode_to_vec()).await;
                match name {
                    _ if !roles.contains('p') => assert_eq!(refusal, "PERMISSION_DENIED", "{name}"),
                    // These take no id. What they answer is checked below.
                    "GetIdentity" | "ListToolCalls" | "ListGrants" | "WatchPending" => {
                        assert_eq!(refusal, "", "{name}")
                    }
                    "CreateSignInLink" => assert_eq!(refusal, "INVALID_ARGUMENT"),
                    _ => assert!(refusal.ends_with("NOT_FOUND"), "{name}: {refusal}"),
                }
            }
        }
        assert_eq!((api.records(Default::default()).await, api.grants().await), (vec![], vec![]));
        let mut stream = api.calls().watch_pending(WatchPendingRequest::default()).await.unwrap().into_inner();
        let own = open(user, user).await;
        for _ in 0..2 {
            theirs.ask("true").await;
            let asked = own.ask("true").await.call;
            let mut next = stream.message().await.unwrap().unwrap();
            while next.id != asked.id {
                assert_eq!(next.conversation, user);
                next = stream.message().await.unwrap().unwrap();
            }
        }
    }
    assert_eq!(
        (daemon.api.call(&pending.id).await.state(), daemon.api.grants().await),
        (CallState::Pending, vec![grant])
    );
}

#[tokio::test]
async fn listings_hold_only_what_a_token_reaches() {
    let daemon = Daemon::start(ENABLED).await;
    let runtime = async |words| daemon.api.with(&daemon.token(&format!("{words} --role runtime")).await);
    let (a, b, rival) =
        (runtime("a --org acme --agent one").await, runtime("b --org acme").await, runtime("a --org rival").await);
    a.open(opening("", "one", "", "mine")).await.unwrap().sh("echo a >file").await;
    b.open(opening("", "two", "", "theirs")).await.unwrap().sh("true").await;
    assert_eq!(
        rival.open(opening("", "one", "", "mine")).await.unwrap().sh("ls").await,
        "",
        "the same id, another session"
    );

    assert_eq!(reason(a.open(opening("", "two", "", "new")).await), "PERMISSION_DENIED");
    let theirs = Workspace { api: a.clone(), at: SessionRef { conversation: "theirs".into(), ..Default::default() } };
    assert_eq!(reason(theirs.read("x").await), "SESSION_NOT_FOUND");
    let operator = daemon.api.with(&daemon.token("o --role operator --org acme").await);
    for (api, sessions, calls) in [(&a, 1, 1), (&b, 2, 1), (&rival, 1, 1), (&operator, 2, 2), (&daemon.api, 3, 3)] {
        let listed = api.sandbox().list_sessions(ListSessionsRequest::default()).await.unwrap().into_inner();
        assert_eq!((listed.sessions.len(), api.records(Default::default()).await.len()), (sessions, calls));
    }
    let tokens = operator.admin().list_tokens(ListTokensRequest::default()).await.unwrap().into_inner().tokens;
    let entries =
        operator.admin().list_audit_entries(ListAuditEntriesRequest::default()).await.unwrap().into_inner().entries;
    assert_eq!(tokens.len(), 3);
    assert!(!entries.is_empty() && entries.iter().all(|entry| entry.org == "acme"));
    let promotion = CreateTokenRequest { principal: "x".into(), role: Role::Admin.into(), ..Default::default() };
    assert_eq!(reason(operator.admin().create_token(promotion).await), "PERMISSION_DENIED");
}

#[tokio::test]
async fn no_principal_decides_its_own_call() {
    let daemon = Daemon::start("").await;
    let runtime = daemon.api.with(&daemon.token("sam --role runtime").await);
    let call = runtime.open(opening("", "", "", "c")).await.unwrap().ask("true").await.call;
    assert_eq!(
        reason(daemon.api.with(&daemon.token("sam --role approver").await).approve(&call).await),
        "PERMISSION_DENIED"
    );
    let approved = daemon.api.with(&daemon.token("kim --role approver").await).approve(&call).await.unwrap();
    assert_eq!((&*approved.principal, &*approved.decision.unwrap().principal), ("sam", "kim"));
}

#[tokio::test]
async fn revoking_or_expiry_ends_a_token_and_its_open_streams() {
    let daemon = Daemon::start(ENABLED).await;
    let made = daemon.words("--json tokens create r --role runtime").await.json();
    let api = daemon.api.with(made["secret"].as_str().unwrap());
    let running = api.open(opening("", "", "", "c")).await.unwrap().occupy().await;
    daemon.cli(&["tokens", "revoke", made["token"]["id"].as_str().unwrap()]).await.ok();
    assert_eq!(reason(running.trailer().await), "UNAUTHENTICATED");
    assert_eq!(reason(api.open(opening("", "", "", "c")).await), "UNAUTHENTICATED");
    assert!(daemon.words("--json tokens list").await.json()[0]["revoke_time"].is_string());

    let brief = daemon.api.with(&daemon.token("p --role approver --ttl 2s").await);
    let ended =
        async { brief.calls().watch_pending(WatchPendingRequest::default()).await?.into_inner().message().await };
    assert_eq!(reason(ended.await), "UNAUTHENTICATED");
}

#[tokio::test]
async fn the_command_line_reaches_a_daemon_over_tls_with_a_token() {
    let daemon = Daemon::start_with_tls(ENABLED).await;
    let token = daemon.token("r --role runtime --org acme").await;
    let run = async |scheme, ca: &str, token: &str| {
        let mut command = daemon.command(&["run", "-c", "c", "--", "echo over tcp"]);
        command.env("SANDBOXD_ADDR", format!("{scheme}:{}", daemon.port("grpc"))).env("SANDBOXD_TOKEN", token);
        command.envs((!ca.is_empty()).then_some(("SANDBOXD_CA", ca)));
        run_program(command, "").await
    };
    assert_eq!(run("https://localhost", "cert.pem", &format!("{token}\r\n")).await.ok().stdout, "over tcp\n");
    run("https://localhost", "cert.pem", "").await.fails_with("UNAUTHENTICATED");
    run("https://localhost", "", &token).await.fails_with("certificate");
    run("http://sandboxd.invalid", "", &token).await.fails_with("use https://");
    assert_eq!(daemon.words("--json sessions list").await.json()[0]["org"], "acme");
}
