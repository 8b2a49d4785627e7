//! Judges the status and the body of an HTTP answer, in any version of HTTP.

use evpulse_engine::{DataFailure, HttpCheck, MAX_BODY_BYTES, StatusCodes};

use super::progress::Progress;
use super::search::{Pattern, Rest, Search};
use super::{Next, Unavailable};

pub struct Conditions {
    status: StatusCodes,
    text: Option<Pattern>,
    regex: Option<Pattern>,
}

impl Conditions {
    pub fn new(check: &HttpCheck) -> Result<Self, Unavailable> {
        Ok(Self {
            status: check.status.clone(),
            text: (check.body.as_ref()).map(|text| Pattern::text(text.as_bytes())),
            regex: (check.body_regex.as_deref().map(Pattern::regex)).transpose()?,
        })
    }
}

#[derive(Default)]
pub struct Answer {
    body_bytes: usize,
    /// Only while the verdict waits for the body.
    searches: Option<Box<Searches>>,
}

#[derive(Default)]
struct Searches {
    text: Search,
    regex: Search,
}

impl Answer {
    pub fn status(&mut self, conditions: &Conditions, status: u16, progress: &mut Progress) {
        if !conditions.status.contains(status) {
            progress.judge(Err(DataFailure::HttpStatus(status)));
        } else if conditions.text.is_none() && conditions.regex.is_none() {
            progress.judge(Ok(()));
        } else {
            self.searches = Some(Box::default());
        }
    }

    pub fn body(&mut self, conditions: &Conditions, piece: &[u8], progress: &mut Progress) {
        let room = MAX_BODY_BYTES.saturating_sub(self.body_bytes);
        self.body_bytes += piece.len();
        if piece.len() > room {
            self.search(conditions, &piece[..room], Rest::Unread, progress);
            progress.next = Next::Reset;
        } else {
            self.search(conditions, piece, Rest::Follows, progress);
        }
    }

    /// After this, there is a verdict.
    pub fn end(&mut self, conditions: &Conditions, progress: &mut Progress) {
        self.search(conditions, &[], Rest::Nothing, progress);
    }

    pub fn held_bytes(&self) -> usize {
        (self.searches.as_ref()).map_or(0, |both| both.text.held_bytes() + both.regex.held_bytes())
    }

    fn search(
        &mut self,
        conditions: &Conditions,
        piece: &[u8],
        rest: Rest,
        progress: &mut Progress,
    ) {
        let Some(searches) = &mut self.searches else {
            return;
        };
        let holds = |pattern: &Option<Pattern>, search: &mut Search| {
            (pattern.as_ref()).is_none_or(|pattern| search.feed(pattern, piece, rest))
        };
        let has_text = holds(&conditions.text, &mut searches.text);
        let matches = holds(&conditions.regex, &mut searches.regex);
        progress.judge(match (has_text, matches) {
            (true, true) => Ok(()),
            _ if rest == Rest::Follows => return,
            (false, _) => Err(DataFailure::BodyLacksText),
            (true, false) => Err(DataFailure::BodyMismatch),
        });
        self.searches = None;
    }
}
