//! Keeps Helium's quantised layers on disk, a file each, and maps them back.
//!
//! A file is the two norms' gains, then each matrix's values and its scales. The shapes fix every length.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use bytemuck::{cast_slice, pod_collect_to_vec};
use bytes::Bytes;
use sha2::Digest;

use super::calibration::CALL;
use crate::backend::cache;
use crate::backend::weights::{GROUP, Matrix, WeightFormat};
use crate::model::dense::Dense;
use crate::model::source::Checkpoint;
use crate::model::tensors::read_file;
use crate::model::weights::Layer;

/// Raise it when the quantiser's results or this layout change.
const VERSION: u32 = 2;

pub struct Store {
    /// `None` once it has proved unwritable.
    folder: Option<PathBuf>,
    format: WeightFormat,
}

impl Store {
    /// For 4 or 8 bits.
    pub fn open(checkpoint: &Checkpoint, format: WeightFormat) -> Result<Self> {
        let hash = checkpoint.tensors.fingerprint()?.chain_update(format!("{VERSION}{:?}{CALL}", checkpoint.config));
        let name = format!("{}-{format:?}", hex::encode(&hash.finalize()[..12])).to_lowercase();
        Ok(Self { folder: cache::folder("weights").map(|folder| folder.join(name)), format })
    }

    /// The stored layer with the shapes of `dense`, if its file is there and whole.
    pub fn read(&self, index: usize, dense: &Layer<Dense>) -> Option<Layer<Matrix>> {
        let mut file = read_file(&self.path(index)?).ok()?;
        let attention_norm = take_floats(&mut file, dense.attention_norm.len())?;
        let gate_norm = take_floats(&mut file, dense.gate_norm.len())?;
        let [qkv, attention_out, gate, down] = dense.matrices().map(|dense| self.take_matrix(&mut file, dense));
        let layer =
            Layer { attention_norm, qkv: qkv?, attention_out: attention_out?, gate_norm, gate: gate?, down: down? };
        file.is_empty().then_some(layer)
    }

    /// A failure only costs time at the next start, so it is logged and no more.
    pub fn write(&mut self, index: usize, layer: &Layer<Matrix>) {
        let Some(path) = self.path(index) else { return };
        if let Err(error) = write_layer(&path, layer) {
            let path = path.display();
            tracing::warn!(
                "cannot keep quantised weights in {path} ({error}); set MOSHI_BRIDGE_CACHE to a writable folder"
            );
            self.folder = None;
        }
    }

    fn path(&self, index: usize) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.join(format!("layer-{index}")))
    }

    fn take_matrix(&self, file: &mut Bytes, &Dense { rows, columns, .. }: &Dense) -> Option<Matrix> {
        let (values, groups, row_scale) = match self.format {
            WeightFormat::Int4 => (take(file, rows * columns / 2)?, take(file, rows * columns / GROUP * 4)?, None),
            _ => (take(file, rows * columns)?, Bytes::new(), Some(take_floats(file, rows)?)),
        };
        Some(Matrix { rows, columns, format: self.format, values, groups, row_scale })
    }
}

fn take(file: &mut Bytes, length: usize) -> Option<Bytes> {
    (length <= file.len()).then(|| file.split_to(length))
}

fn take_floats(file: &mut Bytes, count: usize) -> Option<Arc<[f32]>> {
    Some(pod_collect_to_vec::<u8, f32>(&take(file, count * size_of::<f32>())?).into())
}

/// The file appears whole or not at all, even across a power cut or beside another process.
fn write_layer(path: &Path, layer: &Layer<Matrix>) -> std::io::Result<()> {
    cache::write_whole(path, |file| {
        file.write_all(cast_slice(&layer.attention_norm))?;
        file.write_all(cast_slice(&layer.gate_norm))?;
        for matrix in layer.matrices() {
            for part in [&matrix.values, &matrix.groups, cast_slice(matrix.row_scale.as_deref().unwrap_or_default())] {
                file.write_all(part)?;
            }
        }
        Ok(())
    })
}
