//! The JSON in which records are stored. It has types of its own, so that no change to the model alters it by accident.
//!
//! Each type's stored form lists its fields again, and a field that the model gains does not compile until it is
//! listed. To keep what a release stored readable:
//!
//! - Never rename, reorder or remove a field or a variant. Fingerprints and digests hash this JSON.
//! - Give a new field `#[serde(default)]`. In a request, a file or a profile, also leave it out while it is unset, with
//!   `skip_serializing_if`, so that their hashes stay the same.
//! - Raise a record's `format` if an older daemon of the same cluster would misread it. That daemon then refuses it.

#[macro_use]
mod forms;
mod calls;
mod governance;
mod sessions;
mod workspaces;

use serde::{Serialize, de::DeserializeOwned};

use crate::model::{Digest, Error, FileInfo, Request, Result};

/// A type of the model that has a stored form.
pub trait Stored: Sized {
    type Form: Serialize + DeserializeOwned;

    fn to_form(&self) -> Self::Form;
    fn from_form(form: Self::Form) -> Self;
}

pub fn encode(record: &impl Stored) -> String {
    serde_json::to_string(&record.to_form()).expect("records have only string keys")
}

pub fn encode_list(items: &[impl Stored]) -> String {
    serde_json::to_string(&List(items, Stored::to_form)).expect("records have only string keys")
}

pub fn decode<T: Stored>(json: &str) -> Result<T> {
    let unreadable = |error| Error::provider(format_args!("a stored record cannot be read: {error}"));
    serde_json::from_str(json).map(T::from_form).map_err(unreadable)
}

/// The digest of a request and its files, which tells a retry from a different request under the same id. Files
/// that have only been touched since are still the same.
pub fn fingerprint(request: &Request, files: &[FileInfo]) -> Digest {
    let timeless = |file: &FileInfo| FileInfo { modified: None, ..file.clone() }.to_form();
    Digest::of_value(&(request.to_form(), List(files, timeless)))
}

/// About how many bytes a call with this request takes in the database, without its files.
pub fn size_of_record(request: &Request) -> u64 {
    2048 + encode(request).len() as u64
}

/// Serializes a list one item at a time, since an upload may have 200,000 files.
struct List<'a, T, F>(&'a [T], fn(&T) -> F);

impl<T, F: Serialize> Serialize for List<'_, T, F> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().map(self.1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::*;

    #[test]
    fn a_fingerprint_hashes_the_json_of_format_1() {
        let command = Request::RunCommand(Command::new(Program::Shell("ls".into())));
        let json = r#"[{"run_command":{"program":{"shell":"ls"},"cwd":"/workspace","env":{},"timeout":null,"stdin":"null","reason":"","as_root":false,"list_changes":false}},[]]"#;
        assert_eq!(fingerprint(&command, &[]), Digest::of(json.as_bytes()));

        let file = FileInfo { path: "/workspace/d".into(), kind: FileKind::Directory, ..FileInfo::default() };
        let json = r#"["stage_files",[{"path":"/workspace/d","lossy_path":false,"kind":"directory","size":0,"mode":null,"sha256":null,"link_target":null,"modified":null,"marks":[]}]]"#;
        assert_eq!(fingerprint(&StageRequest.into(), &[file]), Digest::of(json.as_bytes()));
    }

    #[test]
    fn a_record_with_no_format_is_read_and_one_of_a_later_format_is_refused() {
        let read = |format: &str| decode::<Vouched>(&format!(r#"{{{format}"principal":"p","token":null}}"#));
        assert_eq!(read("").unwrap().principal, "p");
        assert!(encode(&read(r#""format":1,"#).unwrap()).starts_with(r#"{"format":1,"#));
        assert!(read(r#""format":2,"#).unwrap_err().message.contains("a newer sandboxd"));
    }
}
