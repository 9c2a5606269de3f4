//! How loud the caller is now, against their own habit.

/// A telephone talker's usual level in dBFS, which stands in until the caller's own is known.
const USUAL_LEVEL: f32 = -26.0;
/// The usual level counts as so many packets of the caller's own, and the average forgets over so many (10 s).
const PACKETS_ASSUMED: f32 = 10.0;
const PACKETS_REMEMBERED: f32 = 500.0;
/// Loudness goes from 0 to 1 over so many dB, with the average in the middle.
const RANGE: f32 = 24.0;

/// The mean of some levels in dBFS.
#[derive(Clone, Copy, Default)]
struct Mean {
    level: f32,
    packets: f32,
}

impl Mean {
    fn absorb(&mut self, other: Self) {
        let packets = self.packets + other.packets;
        self.level += (other.level - self.level) * other.packets / packets.max(1.0);
        self.packets = packets.min(PACKETS_REMEMBERED);
    }
}

pub struct Loudness {
    average: Mean,
    sound: Mean,
}

impl Default for Loudness {
    fn default() -> Self {
        Self { average: Mean { level: USUAL_LEVEL, packets: PACKETS_ASSUMED }, sound: Mean::default() }
    }
}

impl Loudness {
    /// Takes the level of a packet of speech.
    pub fn hear(&mut self, level: f32) {
        self.sound.absorb(Mean { level, packets: 1.0 });
    }

    pub fn end_sound(&mut self) {
        self.average.absorb(std::mem::take(&mut self.sound));
    }

    /// From 0 to 1, and 0 when there is no sound.
    pub fn of_sound(&self) -> f32 {
        if self.sound.packets == 0.0 {
            return 0.0;
        }
        (0.5 + (self.sound.level - self.average.level) / RANGE).clamp(0.0, 1.0)
    }
}
