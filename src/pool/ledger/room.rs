//! What a pool knows of the room that its caps leave it.

/// A capped pool asks for room, and may open only what it is given in answer.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Room {
    #[default]
    Uncapped,
    /// The pool has needed no more since the last answer.
    Unasked,
    Asked,
    /// The last answer gave less than the pool wanted.
    Denied,
}

impl Room {
    /// Returns whether that is news.
    pub fn ask(&mut self) -> bool {
        let is_new = *self == Self::Unasked;
        if is_new {
            *self = Self::Asked;
        }
        is_new
    }
}
