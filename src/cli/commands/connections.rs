//! `sandboxd connections`.

use anyhow::{Context, Result, ensure};
use clap::Subcommand;

use crate::{
    cli::{
        options::{Global, Org},
        prompt,
        render::{print, report::Sheet},
    },
    client::{Client, Failure, json},
    model::{escape, indented},
    proto::*,
};

#[derive(Subcommand)]
pub enum Connections {
    /// Ask each server for its tools, and say which are accepted
    List(Org),
    /// Show what a tool, or each tool of a connection, claims to be
    Show {
        /// CONNECTION or CONNECTION.tool
        name: String,
        #[command(flatten)]
        org: Org,
        /// Really call the tool, once, with these arguments
        #[arg(long, value_name = "JSON")]
        test: Option<String>,
    },
    /// Show a tool, and accept it as it is now defined
    Accept {
        /// CONNECTION.tool
        function: String,
        #[command(flatten)]
        org: Org,
        /// read, draft, create, update, execute, send, delete or privileged [default: the one that is proposed]
        #[arg(long)]
        effect: Option<String>,
        /// Accept without asking, if the definition still has this digest
        #[arg(long)]
        digest: Option<String>,
        /// Accept whatever is now defined, without asking
        #[arg(long, short, conflicts_with = "digest")]
        yes: bool,
    },
}

impl Connections {
    pub async fn execute(self, global: &Global) -> Result<()> {
        let client = global.connect().await?;
        match self {
            Self::List(org) => list(global, &ask(&client, &org, "").await?),
            Self::Show { name, org, test } => {
                let connection = find(&client, &org, &name).await?;
                let sheets: Vec<_> = connection.tools.iter().map(|tool| describe(&connection, tool)).collect();
                let Some(arguments_json) = test else {
                    return print::outcome(global.json, &connection, sheets.join("\n\n"));
                };
                let request = TestToolRequest { org: org.name(), function: name, arguments_json };
                let answer = client.admin().test_tool(request).await?.into_inner();
                let mut sheet = Sheet::default();
                sheet.add_lines("Result", &indented(&answer.result_json));
                print::outcome(global.json, &answer, format_args!("{}\n{}", sheets.concat(), sheet.text()))
            }
            Self::Accept { function, org, effect, digest, yes } => {
                ensure!(function.contains('.'), "name one tool, as in {function}.TOOL");
                let connection = find(&client, &org, &function).await?;
                let tool = connection.tools.first().context("the server has no such tool")?;
                let effect = effect.unwrap_or_else(|| tool.proposed_effect.clone());
                if digest.is_none() {
                    print::note(format_args!("the tool's definition\n{}", describe(&connection, tool)));
                    let question = format!("Accept it with the effect \"{effect}\"?");
                    ensure!(yes || prompt::agrees(&question).await?, "the tool stays as it was");
                }
                let digest = digest.or_else(|| Some(tool.definition.clone()?.digest)).unwrap_or_default();
                let request = AcceptToolRequest { org: org.name(), function, digest, effect };
                let tool = client.admin().accept_tool(request).await?.into_inner();
                print::outcome(
                    global.json,
                    &tool,
                    format_args!("{} accepted as {}", tool.function, tool.accepted_effect),
                )
            }
        }
    }
}

async fn ask(client: &Client, org: &Org, name: &str) -> Result<Vec<Connection>> {
    let request = ListConnectionsRequest { org: org.name(), name: name.into() };
    Ok(client.admin().list_connections(request).await?.into_inner().connections)
}

/// Finds a connection with all its tools or, if `name` is `CONNECTION.tool`, with only that tool.
async fn find(client: &Client, org: &Org, name: &str) -> Result<Connection> {
    let (own, tool) = name.split_once('.').unwrap_or((name, ""));
    let mut connection = ask(client, org, own).await?.pop().context("there is no such connection")?;
    if let Some(error) = connection.error.take() {
        return Err(Failure::from(error).into());
    }
    connection.tools.retain(|it| tool.is_empty() || it.function == name);
    ensure!(!connection.tools.is_empty(), "the server has no tool that is {name:?}");
    Ok(connection)
}

fn list(global: &Global, connections: &[Connection]) -> Result<()> {
    if global.json {
        return print::json(&json::list(connections));
    }
    for error in connections.iter().filter_map(|connection| connection.error.as_ref()) {
        print::note(escape(&error.message));
    }
    let rows = connections.iter().flat_map(|connection| &connection.tools).map(|tool| {
        let Tool { function, state, accepted_effect, proposed_effect, doubts, .. } = tool.clone();
        [function, json::word("ToolState", state), accepted_effect, proposed_effect, doubts.join("; ")]
    });
    print::line(print::columns(["FUNCTION", "STATE", "EFFECT", "PROPOSED", "DOUBTS"], rows))
}

fn describe(connection: &Connection, tool: &Tool) -> String {
    let definition = tool.definition.clone().unwrap_or_default();
    let mut sheet = Sheet::default();
    sheet.add("Tool", format!("{} ({})", tool.function, json::word("ToolState", tool.state)));
    sheet.add("Server", &connection.target);
    sheet.add("Credential", if connection.credential.is_empty() { "none" } else { &connection.credential });
    sheet.add("Title", &definition.title);
    sheet.add_lines("Says", &definition.description);
    sheet.add_lines("Input", &indented(&definition.input_schema_json));
    sheet.add("Output", &definition.output_schema_json);
    sheet
        .add("Annotations", if definition.annotations_json.is_empty() { "none" } else { &definition.annotations_json });
    tool.doubts.iter().for_each(|doubt| sheet.add("Doubt", doubt));
    sheet.add("Proposed", &tool.proposed_effect);
    if !tool.accepted_by.is_empty() {
        sheet.add(
            "Accepted",
            format!("as {} by {} at {}", tool.accepted_effect, tool.accepted_by, print::time(tool.accept_time)),
        );
    }
    sheet.add("Digest", &definition.digest);
    sheet.text()
}
