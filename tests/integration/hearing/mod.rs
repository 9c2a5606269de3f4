//! The front end by itself: what it makes of speech, echo and noise.

mod echo;
mod line;
mod noises;
mod speech;
