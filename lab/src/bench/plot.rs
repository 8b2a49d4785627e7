//! The headline figures as an SVG bar chart.

use std::collections::BTreeMap;

use super::checker::CheckerKind;
use super::figures::{Figures, figure};
use super::suites::{CPU_PER_CHECK, MEMORY, Suite, TOP_RATE};

const WIDTH: u32 = 760;
const MARGIN: u32 = 24;
const BARS_AT: f64 = 136.0;
const LONGEST_BAR: f64 = 380.0;
const ROW: u32 = 30;
/// A title and three bars. It is fixed, so that the docs can replace one panel and keep the others.
const PANEL_HEIGHT: u32 = 4 * ROW + 16;

const STYLE: &str = "text{font:14px system-ui,sans-serif;fill:#1f2328}\
    .title,.value{font-weight:600}.note{fill:#656d76;font-size:12px}\
    .card{fill:#fff;stroke:#d0d7de}.own{fill:#1f7ae0}.haproxy{fill:#9aa4ae}line{stroke:#1f2328}\
    @media(prefers-color-scheme:dark){text{fill:#e6edf3}.note{fill:#8d96a0}\
    .card{fill:#0d1117;stroke:#30363d}.haproxy{fill:#6e7681}line{stroke:#e6edf3}}";

/// One measure, with a bar for each checker.
pub struct Panel {
    /// The name of its region in docs/images/benchmark.svg.
    pub name: &'static str,
    pub suite: Suite,
    measure: &'static str,
    note: &'static str,
}

pub const PANELS: [Panel; 3] = [
    Panel {
        name: "cpu",
        suite: Suite::Cpu,
        measure: CPU_PER_CHECK.0,
        note: "backends at 1 s; less is better",
    },
    Panel {
        name: "rate",
        suite: Suite::Rate,
        measure: TOP_RATE.0,
        note: "addresses, XDP responder; more is better",
    },
    Panel {
        name: "memory",
        suite: Suite::Cpu,
        measure: MEMORY.0,
        note: "backends; less is better",
    },
];

impl Panel {
    /// Draws it below `place` other panels.
    pub fn draw(&self, figures: &Figures, place: u32) -> String {
        let Self { measure, note, .. } = *self;
        let rows = figures.rows.iter().filter(|row| row.measure == measure);
        let scale = LONGEST_BAR / rows.clone().fold(f64::MIN_POSITIVE, |a, b| b.most.max(a));
        let mut y = place * PANEL_HEIGHT + ROW + 8;
        let mut body = format!(
            "<text x='{MARGIN}' y='{y}'><tspan class='title'>{measure}</tspan>\
             <tspan class='note' dx='10'>{} {note}</tspan></text>\n",
            figure(figures.backends.into())
        );
        for row in rows {
            y += ROW;
            let haproxy = row.label == CheckerKind::Haproxy.name();
            let class = if haproxy { "haproxy" } else { "own" };
            let [least, most] = [row.least, row.most].map(|value| BARS_AT + value * scale);
            body += &format!(
                "<text x='{MARGIN}' y='{y}'>{}</text>\
                 <rect class='{class}' x='{BARS_AT}' y='{}' width='{:.1}' height='20' rx='2'/>\
                 <line x1='{least:.1}' x2='{most:.1}' y1='{middle}' y2='{middle}'/>\
                 <text x='{:.1}' y='{y}'><tspan class='value'>{} {}</tspan>\
                 <tspan class='note' dx='8'>{}</tspan></text>\n",
                row.label,
                y - 15,
                row.median * scale,
                most + 8.0,
                figure(row.median),
                row.unit,
                figures.ratio(row).unwrap_or_default(),
                middle = y - 5,
            );
        }
        body
    }
}

/// `None` until there is something to show.
pub fn draw(results: &BTreeMap<Suite, Figures>) -> Option<String> {
    let (mut body, mut count) = (String::new(), 0);
    for panel in &PANELS {
        if let Some(figures) = results.get(&panel.suite) {
            body += &panel.draw(figures, count);
            count += 1;
        }
    }
    let y = count * PANEL_HEIGHT;
    let height = y + ROW + MARGIN / 2;
    (y > 0).then(|| {
        format!(
            "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{height}' \
             viewBox='0 0 {WIDTH} {height}' role='img'>\n\
             <title>evpulse beside HAProxy</title>\n<style>{STYLE}</style>\n\
             <rect class='card' x='.5' y='.5' width='{}' height='{}' rx='8'/>\n{body}\
             <text class='note' x='{MARGIN}' y='{}'>Bars are medians and lines are ranges. \
             Measured over veth, not a physical NIC.</text>\n</svg>\n",
            WIDTH - 1,
            height - 1,
            y + ROW - 6,
        )
    })
}
