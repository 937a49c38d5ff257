//! The facts about how an attempt ended. Protocols and handlers supply them, and `end` alone judges them.

/// What an attempt did to the world.
///
/// It is normally read from the response's status. A handler that knows better puts one in the
/// response's extensions (with axum, by returning it as a response part) or calls
/// [`Attempt::mark`](crate::Attempt::mark).
///
/// ```
/// # #[cfg(feature = "axum")] {
/// use axum::{http::StatusCode, response::IntoResponse};
/// use tower_idempotency::Effect;
///
/// async fn charge() -> impl IntoResponse {
///     // The customer was looked up and not found, and nothing else was done.
///     (StatusCode::NOT_FOUND, Effect::Refused, "no such customer")
/// }
/// # }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Effect {
    /// The operation is over. Its response is stored and replayed.
    Committed,
    /// The request was turned away before any work. The key is free, also for a corrected request.
    Refused,
    /// The attempt failed and changed nothing. The same request may run again.
    None,
    /// The effect may have happened. Nothing runs again until someone finds out.
    Unknown,
}

/// How an attempt holds its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Lease,
    Transactional,
    /// By a lease, with every effect inside a step.
    Resumable,
}

/// How a handler ended, as its protocol sees it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ending {
    pub(crate) exit: Exit,
    /// The effect that the response itself states.
    pub(crate) stated: Option<Effect>,
    /// Whether that comes from behind a layer further in, and so speaks only of what happened there.
    pub(crate) is_relayed: bool,
    pub(crate) hint: Hint,
    /// Whether a caller takes the answer to mean "not yet", as it does a 5xx, and not "never".
    pub(crate) is_inconclusive: bool,
    /// Whether all of the response can be stored.
    pub(crate) is_whole: bool,
}

impl Ending {
    /// An ending with no status to go by.
    pub(crate) const fn without_status(exit: Exit) -> Self {
        Self {
            exit,
            stated: None,
            is_relayed: false,
            hint: Hint::Status(Effect::Unknown),
            is_inconclusive: true,
            is_whole: true,
        }
    }

    /// A success that says nothing more.
    pub(crate) const SUCCESS: Self = Self {
        hint: Hint::Status(Effect::Committed),
        is_inconclusive: false,
        ..Self::without_status(Exit::Success)
    };
}

/// What a response suggests, where its handler has stated nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hint {
    /// Its status has this meaning in the protocol's table.
    Status(Effect),
    /// The application's classifier reads it so, or an extractor of this crate has kept the handler out.
    Known(Effect),
    /// It turns the request down, as 400 and 404 do. That is no evidence that nothing happened.
    Refusal,
    /// It invites the same request again, as 307 and 429 do. Nor is that.
    ComeBack,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    Success,
    /// An error, or a status that is not a success.
    Failure,
    /// The status with which a timeout layer answers after it has dropped a handler.
    TimeoutStatus,
    /// The response's body failed, or its reader left.
    BrokenBody,
    /// Every undo that had anything to take back has finished.
    Undone,
    /// The handler did not return.
    Stopped(Stop),
}

/// Why a handler did not return.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stop {
    Panicked,
    RanTooLong,
    LeaseLapsed,
    /// One of its steps could not go on.
    Halted,
}

/// How far a handler has been seen to get, which bounds what it can have done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reach {
    /// It answered from the request's head alone, as an unmatched route or a token check does.
    #[default]
    Head,
    /// It read the body and waited for nothing, as an extractor does.
    Body,
    /// It has waited, or has prepared a call, and so may have done anything.
    Anything,
}

/// What a handler has said through its attempt, and what it has been seen to do.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Marks {
    pub(crate) effect: Option<Effect>,
    /// Whether `effect` was marked once the response had begun.
    pub(crate) is_marked_in_body: bool,
    pub(crate) has_responded: bool,
    /// Once work has begun, a status alone can no longer say that there was no effect.
    pub(crate) has_begun: bool,
    /// That is work too, unless a rollback undoes it.
    pub(crate) has_named_resource: bool,
    pub(crate) reach: Reach,
    /// How many layers further in have the request just now. What they do is not the handler's doing.
    pub(crate) forwards: u32,
    /// Whether the handler has taken its steps or its transaction. A mode covers only one that has.
    pub(crate) uses_mode: bool,
    pub(crate) upload: Upload,
}

impl Marks {
    pub(crate) fn mark(&mut self, effect: Effect) {
        (self.effect, self.is_marked_in_body) = (Some(effect), self.has_responded);
    }

    pub(crate) fn begin_work(&mut self) {
        self.has_begun = true;
        self.go_on();
    }

    pub(crate) fn reach(&mut self, reach: Reach) {
        if self.forwards == 0 {
            self.reach = self.reach.max(reach);
        }
    }

    /// A mark that nothing has happened is about the past, so it lapses when the handler goes on.
    ///
    /// A job marks a refused connection, tries again, pays, and times out. Its mark must not free the key.
    pub(crate) fn go_on(&mut self) {
        self.effect.take_if(|mark| matches!(mark, Effect::None | Effect::Refused));
    }
}

/// Where a request's body stands. The numbers count finished steps.
///
/// A body that streams to its handler is claimed under a digest that its client gave. Nothing may be
/// recorded as that digest's result until the body has been seen to match it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Upload {
    /// It has matched its digest, or did not need to.
    #[default]
    Sound,
    Unread,
    Reading {
        steps_before: u32,
    },
    /// Any step past the sound ones may hold what it made of a wrong or a partial body.
    Failed {
        sound_steps: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum UploadEvent {
    Lent,
    Read,
    Matched,
    Mismatched,
    /// It broke off, stalled or grew too large. Nothing speaks against what had come by then.
    Cut,
}

impl Upload {
    pub(crate) fn after(self, event: UploadEvent, finished_steps: u32) -> Self {
        match (self, event) {
            (Self::Failed { .. }, _) => self,
            (_, UploadEvent::Lent) => Self::Unread,
            (Self::Unread, UploadEvent::Read) => Self::Reading { steps_before: finished_steps },
            (_, UploadEvent::Read) => self,
            (_, UploadEvent::Matched) => Self::Sound,
            (Self::Reading { steps_before }, UploadEvent::Mismatched) => {
                Self::Failed { sound_steps: steps_before }
            }
            (_, UploadEvent::Mismatched | UploadEvent::Cut) => {
                Self::Failed { sound_steps: finished_steps }
            }
        }
    }
}
