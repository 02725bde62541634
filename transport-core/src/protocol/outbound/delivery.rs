//! How far one delivery has come, and how it ends.

use crate::{Error, Fate, Result, protocol::wire::TransferMode};

#[derive(Default)]
pub struct Delivery {
    stage: Stage,
    verdict: Verdict,
    /// Streams that have yet to report whether they got to their end.
    streams: u32,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    /// It waits for a link.
    #[default]
    Unannounced,
    /// The peer has its form, and cannot have its bytes without another message from us.
    Offered(TransferMode),
    /// A receive could succeed with nothing more from us.
    Committed(TransferMode),
}

#[derive(Default)]
enum Verdict {
    #[default]
    Open,
    /// We have taken the value back, and wait to hear whether a receive was faster.
    Revoked(Error),
    Taken,
    /// The fate holds only if a receive could have succeeded.
    Failed(Error, Fate),
}

impl Delivery {
    #[inline]
    pub fn announced(&mut self, mode: TransferMode) {
        self.stage = match mode {
            TransferMode::Eager | TransferMode::Local => Stage::Committed(mode),
            TransferMode::OnRequest => Stage::Offered(mode),
            _ => Stage::Offered(TransferMode::Bulk),
        };
    }

    /// The last message that a receive needs has been sent.
    pub fn commit(&mut self) {
        if let Stage::Offered(mode) = self.stage {
            self.stage = Stage::Committed(mode);
        }
    }

    pub fn begin_stream(&mut self) {
        self.streams += 1;
    }

    pub fn end_stream(&mut self) {
        self.streams -= 1;
    }

    /// Whether a receive may have all that it needs, for all that we know yet.
    pub fn may_be_taken(&self) -> bool {
        self.is_committed() || self.streams > 0
    }

    /// Why it was revoked, once it is plain that no receive can have been faster.
    pub fn revoked_in_time(&self) -> Option<Error> {
        let Verdict::Revoked(error) = &self.verdict else { return None };
        (!self.may_be_taken()).then(|| error.clone())
    }

    fn mode(&self) -> Option<TransferMode> {
        match self.stage {
            Stage::Unannounced => None,
            Stage::Offered(mode) | Stage::Committed(mode) => Some(mode),
        }
    }

    pub fn is_announced(&self) -> bool {
        self.stage != Stage::Unannounced
    }

    pub fn is_committed(&self) -> bool {
        matches!(self.stage, Stage::Committed(_))
    }

    /// Whether its bytes are in frames that have been queued, so that the peer keeps them whatever
    /// becomes of us.
    pub fn is_in_frames(&self) -> bool {
        matches!(self.stage, Stage::Committed(TransferMode::Eager | TransferMode::OnRequest))
    }

    /// Whether the peer may ask for its bytes in this way.
    pub fn is_on_offer(&self, mode: TransferMode) -> bool {
        self.mode() == Some(mode) && self.is_open()
    }

    pub fn is_open(&self) -> bool {
        matches!(self.verdict, Verdict::Open)
    }

    /// Says whether it was open.
    pub fn revoke(&mut self, error: &Error) -> bool {
        let is_open = self.is_open();
        if is_open {
            self.verdict = Verdict::Revoked(error.clone());
        }
        is_open
    }

    /// The peer says that a receive has taken the value.
    #[inline]
    pub fn taken(&mut self) -> Result<()> {
        if !self.may_be_taken() {
            return Err(Error::protocol("it took what it never had"));
        }
        self.verdict = Verdict::Taken;
        Ok(())
    }

    /// The first error wins. `fate` holds only if a receive could have succeeded.
    pub fn fail(&mut self, error: Error, fate: Fate) {
        self.verdict = match &self.verdict {
            Verdict::Open => Verdict::Failed(error, fate),
            Verdict::Revoked(first) => Verdict::Failed(first.clone(), fate),
            Verdict::Taken | Verdict::Failed(..) => return,
        };
    }

    /// `None` until it is decided.
    #[inline]
    pub fn result(&self) -> Option<Result<()>> {
        match &self.verdict {
            Verdict::Open | Verdict::Revoked(_) => None,
            Verdict::Taken => Some(Ok(())),
            Verdict::Failed(error, fate) => {
                let fate = if self.is_committed() { *fate } else { Fate::NotDelivered };
                Some(Err(error.clone().with_fate(fate)))
            }
        }
    }
}
