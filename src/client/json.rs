//! Messages as the JSON that `--json` prints: the API's field names, numbers as numbers, enum values in lower case
//! without their prefix, times in RFC 3339, durations in seconds, and null for what is absent.

use std::sync::LazyLock;

use prost_reflect::{DescriptorPool, DynamicMessage, Kind, ReflectMessage, Value as Field};
use serde_json::Value;

use super::Failure;

pub static POOL: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(crate::proto::DESCRIPTORS).expect("the build made these descriptors"));

pub fn of<M: prost::Name>(message: &M) -> Value {
    let descriptor = POOL.get_message_by_name(&M::full_name()).expect("every message has its descriptor");
    DynamicMessage::decode(descriptor, &*message.encode_to_vec()).map_or(Value::Null, |message| object(&message))
}

pub fn list<M: prost::Name>(messages: &[M]) -> Value {
    messages.iter().map(of).collect()
}

fn object(message: &DynamicMessage) -> Value {
    let descriptor = message.descriptor();
    let special = match descriptor.full_name() {
        "google.protobuf.Timestamp" => message.transcode_to().map(|at: prost_types::Timestamp| at.to_string().into()),
        "google.protobuf.Duration" => message.transcode_to().map(|span| seconds(span).into()),
        "google.rpc.Status" => message.transcode_to().map(|it: tonic_types::pb::Status| Failure::from(it).json()),
        _ => {
            let fields =
                descriptor.fields().map(|field| match field.supports_presence() && !message.has_field(&field) {
                    true => (field.name().to_owned(), Value::Null),
                    false => (field.name().to_owned(), value(&message.get_field(&field), &field.kind())),
                });
            return fields.collect();
        }
    };
    special.unwrap_or_default()
}

pub fn seconds(span: prost_types::Duration) -> f64 {
    std::time::Duration::try_from(span).unwrap_or_default().as_secs_f64()
}

fn value(field: &Field, kind: &Kind) -> Value {
    match field {
        Field::Bool(it) => (*it).into(),
        Field::I32(it) => (*it).into(),
        Field::I64(it) => (*it).into(),
        Field::U32(it) => (*it).into(),
        Field::U64(it) => (*it).into(),
        Field::F32(it) => (*it).into(),
        Field::F64(it) => (*it).into(),
        Field::String(it) => it.as_str().into(),
        Field::Bytes(it) => String::from_utf8_lossy(it).into(),
        Field::Message(it) => object(it),
        Field::List(items) => items.iter().map(|item| value(item, kind)).collect(),
        Field::Map(map) => {
            map.iter().map(|(key, item)| (key.as_str().unwrap_or_default(), value(item, kind))).collect()
        }
        Field::EnumNumber(number) => kind.as_enum().and_then(|values| word_for(values, *number)).into(),
    }
}

/// `timed_out` for `Outcome::TimedOut`, and nothing for a value that is unspecified.
pub fn word(enumeration: &str, number: i32) -> String {
    POOL.get_enum_by_name(&format!("sandboxd.v1.{enumeration}"))
        .and_then(|it| word_for(&it, number))
        .unwrap_or_default()
}

/// A parser from an enum value's name, as `word` spells it, to its number.
pub fn number(enumeration: &'static str) -> impl Fn(&str) -> Result<i32, String> + Clone {
    move |name| {
        let words: Vec<_> = (1..).map(|number| word(enumeration, number)).take_while(|word| !word.is_empty()).collect();
        let found = words.iter().position(|word| word == name).map(|at| at as i32 + 1);
        found.ok_or_else(|| format!("use one of {}", words.join(", ")))
    }
}

fn word_for(values: &prost_reflect::EnumDescriptor, number: i32) -> Option<String> {
    let prefix = values.default_value().name().len() - "UNSPECIFIED".len();
    Some(values.get_value(number).filter(|_| number != 0)?.name().get(prefix..)?.to_lowercase())
}
