//! Reads the start of each sheet of a workbook. The file is hostile, which is why this runs in a sandbox.

use std::io::Cursor;

use calamine::{Data, Reader, SheetType, SheetVisible, Xlsx, XlsxError};

use crate::{
    model::{Document, MAX_COLUMNS, MAX_ROWS, Sheet, shorten},
    sandbox::protocol::FileError,
};

const MAX_SHEETS: usize = 12;
const MAX_CELL_BYTES: usize = 300;

type Workbook = Xlsx<Cursor<Vec<u8>>>;

pub fn read(bytes: Vec<u8>) -> Result<Document, FileError> {
    let unreadable = |error: XlsxError| FileError::Invalid(format!("it is no workbook that can be read: {error}"));
    let mut workbook = Xlsx::new(Cursor::new(bytes)).map_err(unreadable)?;
    let listed = workbook.sheets_metadata().to_vec();
    let mut document = Document::default();
    document.remarks.push("Only the cells' saved values are shown: no formula, chart, comment or macro.".into());
    if listed.len() > MAX_SHEETS {
        document.remarks.push(format!("Only the first {MAX_SHEETS} of {} sheets are shown.", listed.len()));
    }
    for about in listed.into_iter().take(MAX_SHEETS) {
        let name = shorten(&about.name, MAX_CELL_BYTES).into_owned();
        let mut sheet = Sheet { name, is_hidden: about.visible != SheetVisible::Visible, ..Sheet::default() };
        if about.typ == SheetType::WorkSheet {
            fill(&mut sheet, &mut workbook, &about.name).map_err(unreadable)?;
        }
        document.sheets.push(sheet);
    }
    Ok(document)
}

/// It reads cell by cell, since two far corners would make a whole range too large for memory.
fn fill(sheet: &mut Sheet, workbook: &mut Workbook, name: &str) -> Result<(), XlsxError> {
    let mut cells = workbook.worksheet_cells_reader(name)?;
    while let Some(cell) = cells.next_cell()? {
        let (row, column) = cell.get_position();
        let (row, column) = (row as usize, column as usize);
        let text = text_of(cell.get_value().clone().into());
        if text.is_empty() {
            continue;
        }
        sheet.is_cut |= row >= MAX_ROWS || column >= MAX_COLUMNS || text.len() > MAX_CELL_BYTES;
        if row >= MAX_ROWS {
            break;
        } else if column < MAX_COLUMNS {
            sheet.rows.resize(sheet.rows.len().max(row + 1), Vec::new());
            let cells = &mut sheet.rows[row];
            cells.resize(cells.len().max(column + 1), String::new());
            cells[column] = shorten(&text, MAX_CELL_BYTES).into_owned();
        }
    }
    Ok(())
}

fn text_of(value: Data) -> String {
    match value {
        Data::DateTime(time) if time.is_datetime() => match time.to_ymd_hms_milli() {
            (year, month, day, 0, 0, 0, _) => format!("{year}-{month:02}-{day:02}"),
            (year, month, day, hour, minute, second, _) => {
                format!("{year}-{month:02}-{day:02} {hour:02}:{minute:02}:{second:02}")
            }
        },
        other => other.to_string(),
    }
}
