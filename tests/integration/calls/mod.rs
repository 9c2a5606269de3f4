//! Everything between the phone and the model.

mod audio;
mod bad_input;
mod bad_lines;
mod commands;
mod endpoints;
mod engine;
mod peers;
mod repair;
mod rig;
mod service;
mod signals;
mod sim;
mod turns;
mod twilio;
