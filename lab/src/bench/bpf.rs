//! The benchmark's BPF programs, compiled when it starts.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::{PerCpuArray, PerCpuValues};
use aya::programs::{Program, ProgramError};

use crate::process;

/// Compiles C by way of the file `object`, and makes its maps.
pub fn compile(source: &str, object: &Path) -> Result<Ebpf> {
    let mut clang = Command::new(std::env::var_os("CLANG").unwrap_or("clang".into()));
    clang
        .args("-target bpf -O2 -g -fno-strict-aliasing -Wall -Wextra -Werror -xc -c -".split(' '))
        .arg(format!(
            "-I/usr/include/{}-linux-gnu",
            std::env::consts::ARCH
        ));
    process::run(clang.arg("-o").arg(object), source)?;
    Ok(Ebpf::load_file(object)?)
}

pub fn program<'a, P>(object: &'a mut Ebpf, name: &str) -> Result<&'a mut P>
where
    &'a mut P: TryFrom<&'a mut Program, Error = ProgramError>,
{
    let program = object.program_mut(name);
    Ok(program.context("no such program")?.try_into()?)
}

/// An entry of a per-CPU array.
pub fn read<V: aya::Pod>(object: &Ebpf, map: &str, index: u32) -> Result<PerCpuValues<V>> {
    let map = PerCpuArray::try_from(object.map(map).context("no such map")?)?;
    Ok(map.get(&index, 0)?)
}
