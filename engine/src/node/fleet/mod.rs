//! The node's part in a fleet. It follows the fleet's verdicts, and tells the fleet what this host
//! has and sees.

mod offers;
mod presence;
mod view;
mod votes;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use self::offers::Offers;
use self::presence::TenantPresence;
pub use self::view::FleetView;
use self::votes::Votes;
use super::desired::DesiredState;
use super::message::{Action, FleetSettings};
use super::pools::RunningPools;
use crate::dataplane::Dataplane;
use crate::fleet::FleetCommand;
use crate::health_table::HealthTable;
use crate::output::WriterRole;
use crate::{FabricView, Time};

/// Results that come within this time go into one ballot.
const VOTE_DEBOUNCE: Duration = Duration::from_millis(20);

pub(super) struct FleetMember {
    pub view: FleetView,
    pub offers: Offers,
    pub presence: TenantPresence,
    pub votes: Votes,
    /// Whether each shared output works.
    outputs: BTreeMap<&'static str, bool>,
    /// What each shared output was last told.
    roles: BTreeMap<&'static str, WriterRole>,
    presence_due: bool,
    debounced_until: Time,
}

impl FleetMember {
    pub fn new(settings: FleetSettings) -> Self {
        Self {
            view: FleetView::new(settings),
            offers: Offers::default(),
            presence: TenantPresence::default(),
            votes: Votes::default(),
            outputs: BTreeMap::new(),
            roles: BTreeMap::new(),
            presence_due: true,
            debounced_until: Time::ZERO,
        }
    }

    pub fn set_outputs(&mut self, outputs: BTreeMap<&'static str, bool>) {
        self.presence_due |= std::mem::replace(&mut self.outputs, outputs) != self.outputs;
    }

    /// Something may have changed what this host can do for the fleet.
    pub fn recheck_presence(&mut self) {
        self.presence_due = true;
    }

    /// Has the next [`Self::set_role`] tell every output, since some may be new.
    pub fn forget_roles(&mut self) {
        self.roles.clear();
    }

    pub fn set_role(&mut self, output: &'static str, role: WriterRole) -> Option<Action> {
        (self.roles.insert(output, role) != Some(role)).then_some(Action::Role(output, role))
    }

    pub fn next_wake(&self) -> Option<Time> {
        let report = (self.presence_due || self.votes.are_due()).then_some(self.debounced_until);
        report.into_iter().chain(self.view.next_wake()).min()
    }

    /// Tells the fleet what this host can do, and then how it votes: an isolated host must say so
    /// before it says that its backends have no route. True if what it can do has changed.
    pub fn report(
        &mut self,
        (desired, pools): (&DesiredState, &RunningPools),
        (table, dataplane): (&HealthTable, &Dataplane),
        fabric: &impl FabricView,
        actions: &mut VecDeque<Action>,
        now: Time,
    ) -> bool {
        if now < self.debounced_until || !(self.presence_due || self.votes.are_due()) {
            return false;
        }
        let mut has_changed = false;
        self.debounced_until = now + VOTE_DEBOUNCE;
        if std::mem::take(&mut self.presence_due) {
            let fleet = (self.view.status(), &self.outputs);
            let abilities = self
                .presence
                .update(desired, fleet, (dataplane, fabric), now);
            has_changed = abilities.is_some();
            actions.extend(abilities.map(FleetCommand::SetAbilities).map(Action::Fleet));
        }
        actions.extend(self.votes.cast(pools, table).into_iter().map(Action::Fleet));
        has_changed
    }
}
