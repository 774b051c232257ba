//! A file that the console previews as a table: delimited text, or the sheet of a workbook.

#![no_main]

use std::io::{Cursor, Write};

use sandboxd_fuzz::{model::*, table::Table, workbook};

const WORKBOOK: &str = r#"<workbook xmlns:r="r"><sheets><sheet name="a" sheetId="1" r:id="a"/></sheets></workbook>"#;
const RELATIONS: &str = r#"<Relationships><Relationship Id="a" Type="http://schemas.openxmlformats.org/officeDocument/2006/relationships/worksheet" Target="worksheets/a.xml"/></Relationships>"#;
const PACKAGE: &str = r#"<Relationships><Relationship Id="a" Type="http://schemas.openxmlformats.org/officeDocument/2006/relationships/officeDocument" Target="xl/workbook.xml"/></Relationships>"#;

/// A fuzzer would rarely get an archive right by itself.
fn workbook_with(cells: &str) -> Vec<u8> {
    let sheet = format!("<worksheet><sheetData><row>{cells}</row></sheetData></worksheet>");
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    let stored = zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
    for (name, text) in [
        ("_rels/.rels", PACKAGE),
        ("xl/workbook.xml", WORKBOOK),
        ("xl/_rels/workbook.xml.rels", RELATIONS),
        ("xl/worksheets/a.xml", &sheet),
    ] {
        archive.start_file(name, stored).unwrap();
        archive.write_all(text.as_bytes()).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

libfuzzer_sys::fuzz_target!(init: assert!(workbook::read(workbook_with("")).is_ok()), |text: &str| {
    let tables: Vec<Table> = match text.starts_with('<') {
        true => workbook::read(workbook_with(text)).into_iter().flat_map(|it| it.sheets).map(Into::into).collect(),
        false => Table::of_text("a.csv", text, false).into_iter().collect(),
    };
    for Table { rows, .. } in tables {
        assert!(rows.len() <= MAX_ROWS && rows.iter().all(|row| row.len() <= MAX_COLUMNS));
    }
});
