//! The second section: the KV cache, streamed between the runtime's pages and the file.

use std::io::{self, BufReader, BufWriter, Read, Take, Write};

use ganglion_flash::Uncached;
use ganglion_model::{Checksum, checksum};
use ganglion_runtime::{Owner, Runtime};

use super::{RestoredCache, Version};

const BUFFER_BYTES: usize = 64 << 10;

/// The oldest version that can hold the caches of a `runtime`'s model.
pub fn version(runtime: &Runtime) -> Version {
    if runtime.has_window() {
        Version::Windowed
    } else if runtime.snapshot_bytes() > 0 {
        Version::Recurrent
    } else {
        Version::Plain
    }
}

pub fn write_none(file: &mut Uncached) -> io::Result<()> {
    write_header(file, [0; 3])
}

pub fn write(runtime: &mut Runtime, owner: &Owner, file: &mut Uncached) -> io::Result<()> {
    let fingerprint = runtime.kv_fingerprint();
    let Some(kv) = runtime.saved_kv(owner).filter(|kv| !kv.tokens().is_empty()) else {
        return write_none(file);
    };
    write_header(file, [fingerprint, kv.tokens().len() as u64, kv.len_bytes()])?;
    let mut body = Summed::new(BufWriter::with_capacity(BUFFER_BYTES, file));
    kv.tokens().iter().try_for_each(|token| body.write_all(&token.to_le_bytes()))?;
    kv.write_to(&mut body)?;
    body.inner.write_all(&body.sum.finish().to_le_bytes())?;
    body.inner.flush()
}

/// An error means that the cache is corrupt.
pub fn read(
    runtime: &mut Runtime,
    owner: &Owner,
    context: usize,
    file: &mut Uncached,
) -> io::Result<RestoredCache> {
    let [fingerprint, count, len] = read_header(file)?;
    if count == 0 {
        return Ok(RestoredCache::NotSaved);
    }
    if fingerprint != runtime.kv_fingerprint() {
        return Ok(RestoredCache::OtherModel);
    }
    require(count.saturating_mul(4).saturating_add(len) < file.remaining()?)?;
    let Some(count) = usize::try_from(count).ok().filter(|&count| count <= context) else {
        return Ok(RestoredCache::NoRoom);
    };
    require(len >= runtime.kv_bytes(count))?;

    let mut body = Summed::new(BufReader::with_capacity(BUFFER_BYTES, file));
    let tokens = (0..count).map(|_| read_u32(&mut body)).collect::<io::Result<_>>()?;
    let mut body = body.take(len);
    let verify = |body: &mut Take<Summed<BufReader<&mut Uncached>>>| {
        require(body.limit() == 0)?;
        let Summed { inner, sum } = body.get_mut();
        require(read_u32(inner)? == sum.clone().finish())
    };
    let loaded = runtime.restore_kv(owner, tokens, &mut body, verify)?;
    Ok(if loaded { RestoredCache::Loaded { tokens: count } } else { RestoredCache::NoRoom })
}

/// The fingerprint, the number of tokens and the size of their keys and values.
type Header = [u64; 3];

fn write_header(file: &mut Uncached, header: Header) -> io::Result<()> {
    let fields = header.map(u64::to_le_bytes).concat();
    file.write_all(&[&fields[..], &checksum(&fields).to_le_bytes()].concat())
}

fn read_header(file: &mut Uncached) -> io::Result<Header> {
    let fields = [file.read_bytes()?, file.read_bytes()?, file.read_bytes()?];
    require(read_u32(file)? == checksum(fields.as_flattened()))?;
    Ok(fields.map(u64::from_le_bytes))
}

fn read_u32(from: &mut impl Read) -> io::Result<u32> {
    let mut bytes = [0; 4];
    from.read_exact(&mut bytes).map(|()| u32::from_le_bytes(bytes))
}

fn require(holds: bool) -> io::Result<()> {
    holds.then_some(()).ok_or_else(|| io::ErrorKind::InvalidData.into())
}

/// Keeps the checksum of what passes through.
struct Summed<T> {
    inner: T,
    sum: Checksum,
}

impl<T> Summed<T> {
    fn new(inner: T) -> Self {
        Self { inner, sum: Checksum::default() }
    }
}

impl<R: Read> Read for Summed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.inner.read(buffer).inspect(|&len| self.sum.update(&buffer[..len]))
    }
}

impl<W: Write> Write for Summed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.inner.write(bytes).inspect(|&len| self.sum.update(&bytes[..len]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
