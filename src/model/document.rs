//! What a PDF or a workbook looks like, once a sandbox has converted it for an approver.

use serde::{Deserialize, Serialize};

/// The most of a table that is shown.
pub const MAX_ROWS: usize = 100;
pub const MAX_COLUMNS: usize = 40;

#[derive(Clone, Copy, PartialEq)]
pub enum DocumentKind {
    Pdf,
    Workbook,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Document {
    /// A PDF's first pages, each as a PNG.
    pub pages: Vec<Vec<u8>>,
    pub sheets: Vec<Sheet>,
    /// What is left out, or may be shown wrongly. Each is a sentence.
    pub remarks: Vec<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Sheet {
    pub name: String,
    pub is_hidden: bool,
    pub rows: Vec<Vec<String>>,
    /// It has further rows or columns, or a cell has been shortened.
    pub is_cut: bool,
}

impl DocumentKind {
    pub fn of(path: &str) -> Option<Self> {
        match path.rsplit_once('.')?.1.to_ascii_lowercase().as_str() {
            "pdf" => Some(Self::Pdf),
            "xlsx" | "xlsm" => Some(Self::Workbook),
            _ => None,
        }
    }
}
