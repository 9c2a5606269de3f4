//! Who is speaking. Pure.
