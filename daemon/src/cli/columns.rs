//! Text in aligned columns, and the styles that commands share.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use unicode_width::UnicodeWidthStr;

pub const PLAIN: Style = Style::new();
pub const STRONG: Style = Style::new().bold();
pub const FAINT: Style = Style::new().dimmed();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const WARNING: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default().bold();

pub struct Cell {
    text: String,
    style: Style,
}

pub fn cell(text: impl ToString, style: Style) -> Cell {
    Cell {
        text: printable(text.to_string()),
        style,
    }
}

/// Text that cannot steer a terminal. Some of what is shown comes from other programs' messages.
pub fn printable(text: String) -> String {
    if text.contains(char::is_control) {
        text.replace(char::is_control, " ")
    } else {
        text
    }
}

/// The titles and widths of a table. Rows are measured first and then written, so none is kept.
pub struct Columns<const N: usize> {
    titles: [&'static str; N],
    widths: [usize; N],
}

impl<const N: usize> Columns<N> {
    pub fn fit(titles: [&'static str; N], rows: impl Iterator<Item = [Cell; N]>) -> Self {
        let mut widths = titles.map(UnicodeWidthStr::width);
        for row in rows {
            for (width, cell) in widths.iter_mut().zip(&row) {
                *width = cell.text.width().max(*width);
            }
        }
        Self { titles, widths }
    }

    /// Writes the titles and `rows`, each line after `indent`.
    pub fn write(
        &self,
        out: &mut dyn Write,
        indent: &str,
        rows: impl Iterator<Item = [Cell; N]>,
    ) -> io::Result<()> {
        let titles = self.titles.map(|title| cell(title, FAINT));
        for row in std::iter::once(titles).chain(rows) {
            write!(out, "{indent}")?;
            // Padding is held back until there is text to put after it, so no line ends in spaces.
            let mut padding = 0;
            let columns = row.iter().zip(self.widths).filter(|it| it.1 > 0);
            for (Cell { text, style }, width) in columns {
                if !text.is_empty() {
                    write!(out, "{}{style}{text}{style:#}", " ".repeat(padding))?;
                    padding = 0;
                }
                padding += width.saturating_sub(text.width()) + 2;
            }
            writeln!(out)?;
        }
        Ok(())
    }
}
