//! A long history. Its rows are copies of one real session's and one real call's, made with SQL.

use std::{
    fs,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use sandboxd::proto::{admin_client::AdminClient, *};
use sqlx::{AssertSqlSafe, Connection, Executor, SqliteConnection};

use crate::{crowd::warm, daemon::*, measure::Table};

const SIZES: [(&str, usize, usize); 2] = [("a tenth", 1000, 100_000), ("whole", 10_000, 1_000_000)];
/// A filter is slowest when it finds none, or has most calls to choose from.
const PAGES: [&str; 11] = [
    "calls",
    "calls?user=nobody",
    "calls?org=default&agent=nobody",
    "calls?org=default&function=read_file",
    "calls?org=default&status=went_wrong",
    "calls?org=default&status=exited_0&status=rejected&status=pending",
    "calls?org=default&host=none.test",
    "calls?org=default&host=denied.test",
    "calls?org=default&text=nothing+like+it",
    "calls?org=default&text=report",
    "calls?org=default&text=part-4242.csv",
];

pub async fn measure() -> Result<()> {
    let mut table = Table::default();
    let mut daemons = Vec::new();
    for (at, (size, sessions, calls)) in SIZES.into_iter().enumerate() {
        let mut daemon = Daemon::start(&format!("{ENABLED}server.console = '127.0.0.1:{}'", 8080 + at)).await?;
        daemon.open("c").await?;
        daemon.run_true("c").await?;
        daemon.stop().await;
        fill(&daemon, sessions, calls).await?;
        let began = Instant::now();
        daemon.restart().await?;
        println!("  {size}: {sessions} suspended sessions and {calls} records start in {:.0?}", began.elapsed());
        let (browser, console, cookie) = sign_in(&daemon).await?;
        while browser.get(format!("{console}/calls?text=none")).header("cookie", &cookie).send().await?.status() == 503
        {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        println!("  their commands are indexed after {:.0?}", began.elapsed());
        daemons.push((size, (browser, console, cookie), daemon));
    }
    for round in 0..100 {
        for (size, (browser, console, cookie), daemon) in &daemons {
            warm(&mut table, &format!("true, {size}"), daemon, "c", 1).await?;
            let calls = async { Ok(daemon.calls().list_tool_calls(ListToolCallsRequest::default()).await?) };
            table.time(&format!("list calls, {size}"), calls).await?;
            let sessions = async { Ok(daemon.sandbox().list_sessions(ListSessionsRequest::default()).await?) };
            table.time(&format!("list sessions, {size}"), sessions).await?;
            for path in PAGES {
                let page = async {
                    let page = browser.get(format!("{console}/{path}")).header("cookie", cookie).send().await?;
                    ensure!(page.status() == 200, "the page is {}", page.status());
                    Ok(page.text().await?)
                };
                if round < 20 {
                    table.time(&format!("/{path}, {size}"), page).await?;
                }
            }
        }
    }
    let names: Vec<_> = table.0.iter().map(|(name, _)| name).collect();
    table.print(|name| names.iter().find(|own| ***own == name.replace("whole", "a tenth")).map_or("", |own| own));
    Ok(())
}

async fn fill(daemon: &Daemon, sessions: usize, calls: usize) -> Result<()> {
    let state = daemon.dir.path().join("state");
    let mut database =
        SqliteConnection::connect(&format!("sqlite://{}/database/sandboxd.sqlite", state.display())).await?;
    let ids = |count| {
        format!(
            "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count}), \
             ids(i, new) AS (SELECT i, printf('00000000-0000-7000-8000-%012x', i) FROM n)"
        )
    };
    let statements = format!(
        "PRAGMA cache_size = -500000;
         {} INSERT INTO sessions SELECT new, org, lower(hex('c' || i)), user_name, agent, image, scope, state, storage,
            last_used_at, erase_at, node, json_set(body, '$.id', new, '$.key.conversation', 'c' || i), NULL
            FROM ids, (SELECT * FROM sessions LIMIT 1);
         {} INSERT INTO tool_calls SELECT new, org, lower(hex('c' || (i % {sessions}))), lower(hex(randomblob(32))), user_name,
            agent, function, state, outcome, created_at, principal, node, json_set(body, '$.id', new,
            '$.request.run_command.program', json_object('shell', 'python3 report.py --input data/part-' || i || '.csv'))
            FROM ids, (SELECT * FROM tool_calls LIMIT 1);
         INSERT INTO denials SELECT id, 'denied.test', 443, 'not_allowed', 1, org, created_at FROM tool_calls
            WHERE rowid % 10 = 0;",
        ids(sessions),
        ids(calls)
    );
    database.execute(sqlx::raw_sql(AssertSqlSafe(statements))).await?;
    database.close().await?;
    Ok((1..=sessions)
        .try_for_each(|at| fs::create_dir(state.join(format!("sessions/00000000-0000-7000-8000-{at:012x}"))))?)
}

/// An HTTP client, the console's address and a cookie for it.
async fn sign_in(daemon: &Daemon) -> Result<(reqwest::Client, String, String)> {
    #[expect(deprecated, reason = "reqwest wants a provider even for plain HTTP")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let link = AdminClient::new(daemon.channel())
        .create_sign_in_link(CreateSignInLinkRequest::default())
        .await?
        .into_inner()
        .url;
    let (console, form) = link.split_once("/sign-in?").context("the link has no code")?;
    let browser = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none()).build()?;
    let entering = browser.post(format!("{console}/sign-in")).header("origin", console).body(form.to_owned());
    let entered = entering.header("content-type", "application/x-www-form-urlencoded").send().await?;
    let cookie = entered.headers().get("set-cookie").context("it set no cookie")?.to_str()?;
    Ok((browser, console.into(), cookie.split(';').next().unwrap_or_default().into()))
}
