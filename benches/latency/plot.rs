//! A bar chart in SVG.

use super::{Row, Target};

/// A panel for each row, to its own scale: one caller on the left, many on the right.
pub fn added_latency(targets: &[Target], rows: &[Row]) -> String {
    let width = 390;
    let height = 22 * targets.len() + 20;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{}' height='{}' font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='10' y='22' font-size='15'>Median latency added to a direct call, µs (less is better)</text>\n",
        2 * width,
        rows.len().div_ceil(2) * height + 40
    );
    for (index, row) in rows.iter().enumerate() {
        let left = 10 + index % 2 * width;
        let top = 52 + index / 2 * height;
        let most = (1..targets.len())
            .map(|target| row.added(target, 50, None))
            .fold(1.0, f64::max);
        svg += &format!(
            "<text x='{left}' y='{top}' font-weight='bold'>{}</text>\n",
            row.name
        );
        for (index, Target { name, .. }) in targets.iter().enumerate().skip(1) {
            let x = left + 80;
            let y = top + 22 * index;
            let added = row.added(index, 50, None);
            let length = (210.0 * added / most).max(0.0) as usize;
            let colour = if name == "cri-janitor" {
                "#1f6feb"
            } else {
                "#afb8c1"
            };
            svg += &format!(
                "<text x='{left}' y='{y}'>{name}</text><rect x='{x}' y='{}' width='{length}' height='16' \
                 fill='{colour}'/><text x='{}' y='{y}'>{added:+.0}</text>\n",
                y - 13,
                x + length + 6
            );
        }
    }
    svg + "</svg>\n"
}
