//! Moshi and Mimi, written once as a program.
