//! Codecs, resampling and concealment. Pure.
