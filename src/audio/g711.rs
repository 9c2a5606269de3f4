//! G.711 mu-law, the line's codec on Twilio.

use audio_codec_algorithms::{decode_ulaw, encode_ulaw};

use super::{from_pcm16, to_pcm16};

pub fn from_mulaw(byte: u8) -> f32 {
    from_pcm16(decode_ulaw(byte))
}

pub fn to_mulaw(sample: f32) -> u8 {
    encode_ulaw(to_pcm16(sample))
}
