//! One call as a state machine. Pure: time is an input.
