//! Converts functions and other MCP servers' tools to protobuf messages.

use serde_json::Value;

use super::{
    encode::{text, time},
    status,
};
use crate::{
    model::*,
    policy::masking::mask,
    proto::{self, ToolState},
    supervisor::{ConnectionView, Offer, Ruling, ToolView},
};

impl From<Ruling> for proto::Ruling {
    fn from(Ruling { subject, effect, verdict, line }: Ruling) -> Self {
        let mode = verdict.mode.into();
        let rule = verdict.rule();
        let line = line.unwrap_or(0) as u32;
        Self { subject, effect: text(effect), mode, rule, line, detail: verdict.detail }
    }
}

impl From<Offer> for proto::ListFunctionsResponse {
    fn from(Offer { functions, failures }: Offer) -> Self {
        let functions = functions.into_iter().map(|(ruling, definition)| proto::OfferedFunction {
            ruling: Some(ruling.into()),
            definition: definition.map(Into::into),
        });
        Self { functions: functions.collect(), errors: failures.iter().map(status::in_record).collect() }
    }
}

impl From<ToolDefinition> for proto::ToolDefinition {
    fn from(tool: ToolDefinition) -> Self {
        let json = |value: &Value| text(Some(value).filter(|value| !value.is_null()));
        Self {
            digest: tool.digest().to_string(),
            input_schema_json: json(&tool.input_schema),
            output_schema_json: json(&tool.output_schema),
            annotations_json: json(&tool.annotations),
            title: tool.title,
            description: tool.description,
        }
    }
}

impl From<ToolView> for proto::Tool {
    fn from(ToolView { definition, proposed_effect, doubts, acceptance }: ToolView) -> Self {
        let state = match &acceptance {
            None => ToolState::Unaccepted,
            Some(it) if it.holds_for(Some(definition.digest())) => ToolState::Accepted,
            Some(_) => ToolState::Changed,
        };
        Self {
            function: definition.function.to_string(),
            definition: Some(definition.into()),
            state: state.into(),
            proposed_effect: proposed_effect.to_string(),
            doubts,
            accepted_effect: text(acceptance.as_ref().map(|it| it.effect)),
            accepted_by: text(acceptance.as_ref().map(|it| &it.principal)),
            accept_time: acceptance.and_then(|it| time(it.at)),
        }
    }
}

pub fn connection(ConnectionView { name, settings, tools }: ConnectionView, is_whole: bool) -> proto::Connection {
    let url = settings.url.as_ref().map(|url| url.origin().ascii_serialization() + url.path());
    let header = settings.header.as_deref().unwrap_or("Authorization: Bearer");
    let error = tools.as_ref().err().map(status::in_record);
    let tools = tools.unwrap_or_default().into_iter().map(proto::Tool::from).map(|mut tool| {
        for definition in tool.definition.iter_mut().filter(|_| !is_whole) {
            *definition = proto::ToolDefinition { digest: definition.digest.clone(), ..Default::default() };
        }
        tool
    });
    proto::Connection {
        name: name.to_string(),
        target: mask(&text(url.or(settings.command().map(|command| command.program.line())))).into(),
        credential: text(settings.credential_file.as_ref().map(|file| format!("{header}, from {}", file.display()))),
        error,
        tools: tools.collect(),
    }
}
