use moshi_bridge::backend::program::{After, Before, Linear, Op, Padding, REWIND_STEPS};
use moshi_bridge::backend::weights::WeightFormat::{self, Bf16, F16, Int4, Int8};
use moshi_bridge::backend::{Row, cpu};

use super::rig::{CAPACITY, Noise, Rig, add_stage, program_with_input, row};

const FORMATS: [WeightFormat; 4] = [Int4, Int8, Bf16, F16];

#[derive(Clone, Copy, Debug)]
struct Shape {
    format: WeightFormat,
    rows: usize,
    columns: usize,
    tokens: usize,
    stride: usize,
}

/// One product, as `adjust` leaves it. Its residual, if `adjust` keeps it, is more of the input.
fn rig(shape: Shape, adjust: impl FnOnce(&mut Linear, &mut Noise)) -> Rig {
    let Shape { format, rows, columns, tokens, stride } = shape;
    let mut noise = Noise::new(1);
    let (mut program, exchange) = program_with_input(tokens * (stride + rows));
    let (input, residual) = (exchange.part(0, tokens * stride), exchange.part(tokens * stride, tokens * rows));
    let bare = Linear::new("product", input, noise.matrix(format, rows, columns), program.buffer(tokens * rows));
    let mut op = Linear { tokens, residual: Some(residual), ..bare };
    adjust(&mut op, &mut noise);
    let (label, output) = (format!("{shape:?} then {:?}", op.after), op.output);
    add_stage(&mut program, 0, vec![Op::Linear(op)]);
    Rig::new(label, program, output)
}

fn at_start(calls: usize) -> Vec<Row> {
    (0..calls).map(|slot| row(slot, 0)).collect()
}

#[test]
fn products_match_on_awkward_shapes_and_row_counts() {
    for format in FORMATS {
        for (rows, columns) in [(16, 32), (48, 96), (80, 352), (208, 1056)] {
            let mut rig = rig(Shape { format, rows, columns, tokens: 1, stride: columns }, |op, _| op.residual = None);
            for calls in [1, 2, 3, 4, 5, 6, 7, 17] {
                rig.check(&at_start(calls));
            }
        }
    }
}

#[test]
fn wide_products_keep_their_accuracy_with_huge_activations_and_outlier_channels() {
    let (rows, columns) = (64, 11264);
    for format in FORMATS {
        let mut rig = rig(Shape { format, rows, columns, tokens: 1, stride: columns }, |op, _| op.residual = None);
        let huge = rig.noise.values(columns + rows, 1e5);
        let mut outliers = rig.noise.values(columns + rows, 1.0);
        outliers.iter_mut().step_by(997).for_each(|x| *x *= 1e5);
        let tiny = rig.noise.values(columns + rows, 1e-12);
        rig.check_on(&at_start(3), &[huge, outliers, tiny].concat());
    }
}

#[test]
fn each_step_before_and_after_the_product_matches() {
    let columns = 96;
    let gain = Noise::new(2).factors(columns, 1.0);
    let norms = [Before::RmsNorm { gain, epsilon: 1e-2 }, Before::Standardise { epsilon: 1e-2 }];
    for (format, before) in FORMATS.into_iter().zip([Before::Nothing, Before::Elu].into_iter().chain(norms).rev()) {
        for after in [After::Nothing, After::Elu, After::Gelu, After::SwiGlu] {
            // Half of 176 rows is not a whole number of panels.
            let mut rig = rig(Shape { format, rows: 176, columns, tokens: 3, stride: columns }, |op, noise| {
                (op.before, op.after, op.bias) = (before.clone(), after, Some(noise.values(176, 1.0).into()));
                op.matrix.row_scale.get_or_insert(noise.factors(176, 3.0));
                match after {
                    After::SwiGlu => (op.residual, op.output) = (None, op.output.part(8, 3 * 88)),
                    After::Elu => op.output = op.residual.unwrap(),
                    _ => {}
                }
            });
            rig.check(&[row(2, 0), Row::IDLE, row(0, 7)]);
            let off_centre: Vec<f32> = rig.noise.values(3 * (columns + 176), 300.0).iter().map(|x| x + 100.0).collect();
            rig.check_on(&[row(0, 0)], &off_centre);
        }
    }
}

#[test]
fn convolutions_carry_their_history_and_rewind_it() {
    let repeat = Padding::RepeatFirst { channels: 16 };
    for (format, columns, tokens, stride, padding) in [
        (F16, 48, 101, 16, Padding::Zeros),
        (F16, 16, 7, 8, Padding::Zeros),
        (F16, 64, 1, 32, repeat),
        // These two keep more than one position's worth.
        (Int8, 224, 2, 32, repeat),
        (Int4, 96, 3, 24, Padding::Zeros),
        (Int4, 160, 2, 24, Padding::Zeros),
    ] {
        let shape = Shape { format, rows: 80, columns, tokens, stride };
        let mut rig = rig(shape, |op, _| (op.padding, op.before) = (padding, Before::Elu));
        let last = 2 * REWIND_STEPS;
        let rewound = (0..=last).chain(last - REWIND_STEPS..last).chain(last - 2..last).chain(0..3);
        for (step, position) in rewound.enumerate() {
            let other = if step % 3 == 0 { row(0, step / 3) } else { Row::IDLE };
            rig.check(&[other, row(4, position)]);
        }
    }
}

#[test]
fn a_product_of_the_wrong_shape_is_refused_by_name() {
    let (mut program, input) = program_with_input(32);
    let op = Linear::new("too narrow", input, Noise::new(1).matrix(F16, 32, 32), program.buffer(16));
    add_stage(&mut program, 0, vec![Op::Linear(op)]);
    let error = cpu::open(program, CAPACITY).err().unwrap();
    assert_eq!(error.to_string(), "too narrow: the output must hold 32 values");
}
