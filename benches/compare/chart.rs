//! The medians as bars, in SVG that reads on light and dark pages.

use crate::measure::Table;

const ROW: usize = 26;
const LEFT: f64 = 260.0;
const LONGEST_BAR: f64 = 400.0;

pub fn of(table: &Table) -> String {
    let mut rows: Vec<_> = table.0.iter().map(|(name, _)| (name, table.percentile(name, 50))).collect();
    rows.sort_by(|a, b| a.1.total_cmp(&b.1));
    let scale = LONGEST_BAR / rows.last().map_or(1.0, |row| row.1);
    let height = ROW * rows.len() + 4;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 730 {height}' width='730' font-family='sans-serif' \
         font-size='13' fill='#777f8c'>\n"
    );
    for (at, (name, median)) in rows.into_iter().enumerate() {
        let top = at * ROW + 5;
        let width = median * scale;
        let colour = if name.starts_with("sandboxd") { "#4c6ef5" } else { "#adb5bd" };
        let line = top + 13;
        let label = LEFT - 10.0;
        let figure = LEFT + width + 8.0;
        svg += &format!(
            "<text x='{label}' y='{line}' text-anchor='end'>{name}</text>\
             <rect x='{LEFT}' y='{top}' width='{width:.1}' height='18' rx='2' fill='{colour}'/>\
             <text x='{figure:.1}' y='{line}'>{median:.1} ms</text>\n"
        );
    }
    svg + "</svg>\n"
}
