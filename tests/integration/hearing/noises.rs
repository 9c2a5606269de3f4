//! Sounds that are not the caller's words. They are made otherwise than those the classifier was trained on.

use std::f32::consts::TAU;

use moshi_bridge::audio::LINE_RATE;
use moshi_bridge::turn::Hearing;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::line::*;

/// One to three blasts of breath through the throat, each ending in a grunt.
fn coughs(random: &mut StdRng) -> Vec<f32> {
    let mut bout = Vec::new();
    for _ in 0..random.random_range(1..=3) {
        let (length, period) = (samples(random.random_range(220..420)), random.random_range(28..60));
        let shape = |(index, breath): (usize, f32)| {
            let time = index as f32 / length as f32;
            let grunt = if time > 0.55 && index % period == 0 { 2.0 * (1.0 - time) } else { 0.0 };
            breath * (-4.0 * time).exp() + grunt
        };
        bout.extend(hiss(length, random).into_iter().enumerate().map(shape));
        bout.extend(vec![0.0; samples(60)]);
    }
    [400.0..750.0, 1200.0..1800.0, 2300.0..2900.0]
        .into_iter()
        .fold(bout, |sound, hertz| resonate(&sound, random.random_range(hertz), 300.0))
}

fn key_tones(random: &mut StdRng) -> Vec<f32> {
    let mut press = || {
        let row = [697.0, 770.0, 852.0, 941.0][random.random_range(0..4)];
        let column = [1209.0, 1336.0, 1477.0][random.random_range(0..3)];
        let wave = |hertz: f32, index: usize| (TAU * hertz * index as f32 / LINE_RATE as f32).sin();
        let held = 0..samples([70, 100, 160, 250, 900][random.random_range(0..5)]);
        held.map(|index| wave(row, index) + wave(column, index)).chain([0.0; samples(100)]).collect::<Vec<_>>()
    };
    [press(), press(), press()].concat()
}

/// Coughs and key tones by turns, one every 5 s.
fn disturbed(mut line: Vec<f32>) -> Vec<f32> {
    let mut random = StdRng::seed_from_u64(4);
    for index in 0..line.len() / samples(5000) {
        let sound = if index % 2 == 0 { coughs(&mut random) } else { key_tones(&mut random) };
        add(&mut line, 5000 * index + 1000, &at_level(&sound, random.random_range(-26.0..-14.0)));
    }
    line
}

#[test]
fn ten_minutes_of_car_echo_coughs_and_key_tones_do_not_stop_the_agent() {
    let played = agent(600);
    let mut line = disturbed(car(played.len()));
    add(&mut line, 0, &echo(&played, 320));
    assert_eq!(listen(Hearing::FULL, &played, &line).stop(), None);
}

#[test]
fn nor_do_ten_minutes_of_coughs_and_key_tones_on_a_quiet_line() {
    assert_eq!(listen(Hearing::FULL, &[], &disturbed(vec![0.0; samples(600_000)])).stop(), None);
}

#[test]
fn speech_in_a_car_stops_the_agent() {
    let played = agent(8);
    let mut line = car(played.len());
    add(&mut line, 0, &echo(&played, 320));
    add(&mut line, 5000, &at_level(&caller(30_000..32_500), -22.0));
    let stop = listen(Hearing::FULL, &played, &line).stop();
    assert!(stop.is_some_and(|stop| (5000..5950).contains(&stop)), "{stop:?}");
}
