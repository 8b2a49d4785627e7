//! What is on the screen, how keys change it, and drawing it.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::time::Instant;

use evpulse_engine::State;
use ratatui::Frame;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::Style;
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, BorderType, Padding, Paragraph};

use super::feed::Input;
use super::tables::{self, BAD, FAINT, PLAIN, Row, WARNING, cell, state_style};
use crate::cli::frontends::{self, HOST_DRAINED};
use crate::cli::status::age;
use crate::schema::Status;

const EVENTS_KEPT: usize = 500;
/// A long name must not push the other columns off the screen.
const WIDEST_COLUMN: usize = 48;
const FOCUSED: Style = Style::new().cyan();
const KEYS: &str = "q quit   / filter   Tab next table   ↑ ↓ PgUp PgDn Home End scroll";

const POOLS: usize = 0;
const VTEPS: usize = 1;
const FRONTENDS: usize = 2;
const BACKENDS: usize = 3;
const EVENTS: usize = 4;

#[derive(Default)]
struct Table {
    title: &'static str,
    columns: &'static [&'static str],
    rows: Vec<Row>,
    /// The first row on the screen, and how many fit.
    first: usize,
    page: usize,
}

pub struct Screen {
    tables: [Table; 5],
    focus: usize,
    filter: String,
    typing: bool,
    summary: Row,
    is_host_drained: bool,
    problems: Vec<String>,
    /// Why what is shown is old.
    lost: Option<String>,
    /// The last status's instance, count of probes and time.
    sample: Option<(String, u64, Instant)>,
    /// Newest first, with the time in milliseconds since 1970.
    events: VecDeque<(u64, Span<'static>)>,
}

impl Screen {
    pub fn new(filter: String) -> Self {
        let tables = [
            ("Pools", tables::POOLS),
            ("VTEPs", tables::VTEPS),
            ("Frontends", &frontends::TITLES),
            ("Backends", tables::BACKENDS),
            ("Events", tables::EVENTS),
        ];
        Self {
            tables: tables.map(|(title, columns)| Table {
                title,
                columns,
                ..Table::default()
            }),
            focus: BACKENDS,
            filter,
            typing: false,
            summary: vec![cell("evpulse", PLAIN.bold())],
            is_host_drained: false,
            problems: Vec::new(),
            lost: None,
            sample: None,
            events: VecDeque::new(),
        }
    }

    pub fn take(&mut self, input: Input) -> ControlFlow<()> {
        match input {
            Input::Key(key) => return self.press(key),
            Input::Quit => return ControlFlow::Break(()),
            Input::Resized => {}
            Input::Status(status, at) => self.update(&status, at),
            Input::Lost(cause) => self.lost = Some(cause),
            Input::Event(event) => {
                if let Some(text) = tables::event(&event.body) {
                    self.events.push_front((event.time_ms, text));
                    self.events.truncate(EVENTS_KEPT);
                }
            }
        }
        ControlFlow::Continue(())
    }

    fn update(&mut self, status: &Status, at: Instant) {
        self.tables[POOLS].rows = tables::pools(status);
        self.tables[VTEPS].rows = tables::vteps(status);
        self.tables[FRONTENDS].rows = tables::frontends(status);
        self.tables[BACKENDS].rows = tables::backends(status);
        self.is_host_drained = status.host_drained;
        if !self.is_shown(self.focus) {
            self.focus = BACKENDS;
        }
        (self.problems, self.lost) = (tables::problems(status), None);

        self.summary = vec![cell(format!("evpulse on {}", status.host), PLAIN.bold())];
        for state in [State::Up, State::Down, State::Unknown] {
            let backends = status.pools.iter().flat_map(|pool| &pool.backends);
            let count = backends.filter(|it| it.state == state).count();
            let style = if count == 0 {
                FAINT
            } else {
                state_style(state)
            };
            self.summary
                .push(cell(format!("   {count} {state}"), style));
        }
        let sample = (status.instance.clone(), status.probes, at);
        if let Some((instance, probes, then)) = self.sample.replace(sample)
            && instance == status.instance
        {
            let rate = status.probes.saturating_sub(probes) as f64 / (at - then).as_secs_f64();
            self.summary
                .push(cell(format!("   {rate:.0} probes/s"), PLAIN));
        }
        let rejected: u64 = status.rejected.values().sum();
        let counts = format!(
            "   {rejected} rejected   {} local faults",
            status.local_faults
        );
        self.summary.push(cell(counts, FAINT));
    }

    fn is_shown(&self, table: usize) -> bool {
        table != FRONTENDS || !self.tables[table].rows.is_empty()
    }

    fn move_focus(&mut self, step: usize) {
        self.focus = (self.focus + step) % self.tables.len();
        if !self.is_shown(self.focus) {
            self.move_focus(step);
        }
    }

    fn press(&mut self, key: KeyEvent) -> ControlFlow<()> {
        let (control, count) = (
            key.modifiers.contains(KeyModifiers::CONTROL),
            self.tables.len(),
        );
        let filter = self.filter.clone();
        let Table { first, page, .. } = &mut self.tables[self.focus];
        match key.code {
            KeyCode::Char('c') if control => return ControlFlow::Break(()),
            KeyCode::Char(_) if control => {}
            KeyCode::Char(letter) if self.typing => self.filter.push(letter),
            KeyCode::Backspace if self.typing => drop(self.filter.pop()),
            KeyCode::Enter => self.typing = false,
            KeyCode::Esc => (self.filter, self.typing) = Default::default(),
            KeyCode::Char('q') => return ControlFlow::Break(()),
            KeyCode::Char('/') => self.typing = true,
            KeyCode::Tab => self.move_focus(1),
            KeyCode::BackTab => self.move_focus(count - 1),
            // Drawing keeps `first` within the rows.
            KeyCode::Up | KeyCode::Char('k') => *first = first.saturating_sub(1),
            KeyCode::Down | KeyCode::Char('j') => *first = first.saturating_add(1),
            KeyCode::PageUp => *first = first.saturating_sub(*page),
            KeyCode::PageDown | KeyCode::Char(' ') => *first = first.saturating_add(*page),
            KeyCode::Home | KeyCode::Char('g') => *first = 0,
            KeyCode::End | KeyCode::Char('G') => *first = usize::MAX,
            _ => {}
        }
        if self.filter != filter {
            self.tables.iter_mut().for_each(|table| table.first = 0);
        }
        ControlFlow::Continue(())
    }

    pub fn draw(&mut self, frame: &mut Frame, now_ms: u64) {
        let events = self.events.iter().map(|(time_ms, text)| {
            let ago = cell(age(now_ms.saturating_sub(*time_ms)), FAINT);
            vec![ago, text.clone()]
        });
        self.tables[EVENTS].rows = events.collect();

        let alert = match (&self.lost, self.problems.as_slice()) {
            (Some(cause), _) => Some(cell(format!("not current: {cause}"), BAD.reversed())),
            (None, []) => None,
            (None, [only]) => Some(cell(only, WARNING)),
            (None, [first, ..]) => {
                let count = self.problems.len();
                Some(cell(format!("1 of {count} problems: {first}"), WARNING))
            }
        };
        // A table's frame and titles take three lines.
        let quarter = usize::from(frame.area().height / 4).max(4);
        let tallest = self.tables[POOLS]
            .rows
            .len()
            .max(self.tables[VTEPS].rows.len());
        let frontends = match self.tables[FRONTENDS].rows.len() {
            0 => 0,
            rows => (rows + 3).min(quarter),
        };
        // The events give up some of their room, so that the backends keep theirs.
        let events = (quarter - frontends / 2).max(4);
        let drained = self
            .is_host_drained
            .then(|| cell(HOST_DRAINED, WARNING.reversed()));
        let [
            summary,
            banner,
            notice,
            upper,
            frontends,
            backends,
            events,
            footer,
        ] = Layout::vertical([
            Length(1),
            Length(drained.is_some().into()),
            Length(alert.is_some().into()),
            Length((tallest + 3).min(quarter) as u16),
            Length(frontends as u16),
            Fill(1),
            Length(events as u16),
            Length(1),
        ])
        .areas(frame.area());
        let [pools, vteps] = Layout::horizontal([Fill(3), Fill(2)]).areas(upper);

        frame.render_widget(Line::from(self.summary.clone()), summary);
        frame.render_widget(drained, banner);
        frame.render_widget(alert, notice);
        frame.render_widget(self.footer(), footer);
        let filter = self.filter.to_lowercase();
        let words: Vec<_> = filter.split_whitespace().collect();
        let tables = self
            .tables
            .iter_mut()
            .zip([pools, vteps, frontends, backends, events]);
        for (index, (table, area)) in tables.enumerate() {
            let border = if index == self.focus { FOCUSED } else { FAINT };
            table.draw(frame, area, &words, border);
            // An old "up" must not look like a current one.
            if self.lost.is_some() {
                frame.buffer_mut().set_style(area, Style::reset().dim());
            }
        }
    }

    fn footer(&self) -> Line<'static> {
        let filter = |end| cell(format!("/{}{end}   ", self.filter), FOCUSED);
        Line::from(match (self.typing, self.filter.is_empty()) {
            (true, _) => vec![filter("█"), cell("Enter keep   Esc clear", FAINT)],
            (false, false) => vec![filter(""), cell("Esc clear   ", FAINT), cell(KEYS, FAINT)],
            (false, true) => vec![cell(KEYS, FAINT)],
        })
    }
}

impl Table {
    /// Lays out only the rows that are on the screen, and no column that is blank in all.
    /// `words` are in lower case.
    fn draw(&mut self, frame: &mut Frame, area: Rect, words: &[&str], border: Style) {
        let has = |row: &Row, word| {
            row.iter()
                .any(|it| it.content.to_lowercase().contains(word))
        };
        let rows = self.rows.iter();
        let rows: Vec<_> = rows
            .filter(|row| words.iter().all(|word| has(row, *word)))
            .collect();
        self.page = area.height.saturating_sub(3).into();
        self.first = self.first.min(rows.len().saturating_sub(self.page));
        let shown = &rows[self.first..rows.len().min(self.first + self.page)];

        let mut count = rows.len().to_string();
        if shown.len() < rows.len() {
            count = format!("{}-{} of {count}", self.first + 1, self.first + shown.len());
        }
        if !words.is_empty() {
            count += &format!(", filtered from {}", self.rows.len());
        }
        let titles: Row = self.columns.iter().map(|it| cell(it, FAINT)).collect();
        let lines = || std::iter::once(&titles).chain(shown.iter().copied());
        let width = |column: usize| lines().map(|row| row[column].width()).max().unwrap_or(0);
        let is_blank = |column: usize| {
            !self.rows.is_empty() && self.rows.iter().all(|row| row[column].content.is_empty())
        };
        let widths: Vec<_> = (0..titles.len())
            .map(|it| (!is_blank(it)).then(|| width(it).min(WIDEST_COLUMN)))
            .collect();
        let lines = lines().map(|row| {
            let columns = row
                .iter()
                .zip(&widths)
                .filter_map(|it| Some((it.0, (*it.1)?)));
            let cells = columns.flat_map(|(text, width)| {
                let gap = width.saturating_sub(text.width()) + 2;
                [text.clone(), Span::raw(" ".repeat(gap))]
            });
            Line::from_iter(cells)
        });
        let name = cell(format!(" {} ", self.title), PLAIN.bold().not_dim());
        let block = Block::bordered()
            .border_type(BorderType::Rounded)
            .border_style(border)
            .padding(Padding::left(1))
            .title(vec![name, cell(count + " ", PLAIN)]);
        frame.render_widget(Paragraph::new(Vec::from_iter(lines)).block(block), area);
    }
}
