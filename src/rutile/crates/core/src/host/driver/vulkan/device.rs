//! A Vulkan device: its copies, its code and its launches.

use super::adapter::{self, Adapter, failed};
use super::features::CAPABILITIES;
use super::memory::{Buffer, Heap};
use super::queue::{BETWEEN_SUBMISSIONS, Queue, Timeline};
use super::{About, Device, Mark};
use crate::host::driver::mailbox::{self, COUNTER_BYTES, MAILBOX_BYTES, Mailbox};
use crate::host::error::DriverError;
use crate::host::launch::arguments::Packed;
use crate::host::launch::shape::Shape;
use crate::host::lock;
use crate::host::program::shader::Shader;
use crate::host::program::{Code, Kernel};
use ash::vk;
use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::sync::{Condvar, Mutex, PoisonError};

/// What a command can carry in itself.
const MOST_INLINE_BYTES: usize = 65536;
const STAGING_BYTES: usize = 8 << 20;
const COMPUTE: vk::ShaderStageFlags = vk::ShaderStageFlags::COMPUTE;

struct Gpu {
    about: About,
    adapter: &'static Adapter,
    timeline: Timeline,
    layout: vk::PipelineLayout,
    mailbox: Mailbox,
    /// Where a launch finds arguments that do not fit in the push constants.
    arguments: u64,
    state: Mutex<State>,
    /// Wakes the thread that submits what no later command has.
    has_opened: Condvar,
}

struct State {
    queue: Queue,
    heap: Heap,
    staging: Buffer,
    /// The bytes of it that enqueued copies may be reading.
    staged: usize,
    modules: Vec<Module>,
}

struct Module {
    kernel: &'static Kernel,
    shader: &'static Shader,
    spirv: Vec<u32>,
    segment: u64,
    /// By the block, and the size of the dynamic shared memory.
    pipelines: BTreeMap<([u32; 3], u32), vk::Pipeline>,
}

pub fn start(ordinal: usize) -> Result<&'static dyn Device, DriverError> {
    let adapter = adapter::require(ordinal)?;
    let functions = &*Box::leak(Box::new(adapter.open()?));
    let on_host = |bytes: usize| Buffer::new(functions, adapter, bytes as u64, true).map_err(failed);
    let is_gpu = adapter.properties.device_type != vk::PhysicalDeviceType::CPU;
    let (mut queue, mut heap) = (Queue::new(functions, adapter.family, is_gpu).map_err(failed)?, Heap::default());
    let (reports, counters) = (on_host(MAILBOX_BYTES)?, heap.allocate(&mut queue, adapter, COUNTER_BYTES)?);
    unsafe { (reports.host_address as *mut u8).write_bytes(0, MAILBOX_BYTES) };
    let pushed = [vk::PushConstantRange::default().stage_flags(COMPUTE).size(adapter.push_bytes())];
    let layout = vk::PipelineLayoutCreateInfo::default().push_constant_ranges(&pushed);
    let limits = &adapter.properties.limits;
    let gpu = &*Box::leak(Box::new(Gpu {
        about: About {
            ordinal,
            name: adapter.name.clone(),
            target: adapter.target(),
            multiprocessors: adapter.multiprocessors(),
            max_shared_bytes: adapter.shared_bytes(),
            max_threads: limits.max_compute_work_group_invocations.min(limits.max_compute_work_group_size[0]).min(1024),
        },
        adapter,
        timeline: queue.timeline,
        layout: unsafe { functions.create_pipeline_layout(&layout, None) }.map_err(failed)?,
        mailbox: unsafe { Mailbox::new(reports.host_address as u64, counters) }.reached_at(reports.address),
        arguments: heap.allocate(&mut queue, adapter, MOST_INLINE_BYTES)?,
        state: Mutex::new(State { queue, heap, staging: on_host(STAGING_BYTES)?, staged: 0, modules: Vec::new() }),
        has_opened: Condvar::new(),
    }));
    gpu.fill(counters, 0, COUNTER_BYTES)?;
    let thread = std::thread::Builder::new().name("rutile-vulkan".into()).spawn(|| gpu.submit_stragglers());
    thread.map_err(|_| failed(vk::Result::ERROR_OUT_OF_HOST_MEMORY))?;
    mailbox::collect_at_exit();
    Ok(gpu)
}

impl Gpu {
    fn submit_stragglers(&self) {
        loop {
            let is_idle = |state: &mut State| !state.queue.is_open();
            drop(self.has_opened.wait_while(lock(&self.state), is_idle).unwrap_or_else(PoisonError::into_inner));
            std::thread::sleep(2 * BETWEEN_SUBMISSIONS);
            lock(&self.state).queue.submit().ok(); // The next use gives its error.
        }
    }

    /// Records some commands, and sees to it that they are submitted.
    fn enqueue(&self, record: impl FnOnce(&mut State) -> Result<(), DriverError>) -> Result<(), DriverError> {
        let state = &mut *lock(&self.state);
        let was_open = state.queue.is_open();
        let done = record(state).and_then(|()| state.queue.submit_if_due());
        if !was_open && state.queue.is_open() {
            self.has_opened.notify_one();
        }
        done
    }

    fn pipeline(&self, module: &mut Module, shape: &Shape) -> Result<vk::Pipeline, DriverError> {
        let key = (shape.block, shape.shared_bytes.next_multiple_of(16));
        if let Some(known) = module.pipelines.get(&key) {
            return Ok(*known);
        }
        let (adapter, functions) = (self.adapter, self.timeline.functions);
        let must_ask = adapter.max_subgroups != 0 && module.shader.uses_subgroups;
        // AMD's drivers allow `u32::MAX` subgroups.
        let in_subgroups =
            if must_ask { adapter.max_subgroups.saturating_mul(adapter.subgroup_size) } else { u32::MAX };
        let most = self.about.max_threads.min(in_subgroups);
        if shape.threads() > most.into() {
            let (name, block) = (&adapter.name, shape.block);
            return Err(module
                .kernel
                .refuse(format_args!("can have blocks of {most} threads on {name}, not {block:?}")));
        }
        let constants = [shape.threads() as u32, key.0[0], key.0[1], key.0[2], key.1].map(u32::to_le_bytes);
        let entries = [0, 1, 2, 3, 4].map(|id| vk::SpecializationMapEntry { constant_id: id, offset: 4 * id, size: 4 });
        let specialization = vk::SpecializationInfo::default().map_entries(&entries).data(constants.as_flattened());
        let code = vk::ShaderModuleCreateInfo::default().code(&module.spirv);
        let code = unsafe { functions.create_shader_module(&code, None) }.map_err(failed)?;
        let stage = vk::PipelineShaderStageCreateInfo::default().stage(COMPUTE).module(code).name(c"main");
        let mut size = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default()
            .required_subgroup_size(adapter.subgroup_size);
        let stage = if must_ask { stage.push_next(&mut size) } else { stage }.specialization_info(&specialization);
        let description = [vk::ComputePipelineCreateInfo::default().stage(stage).layout(self.layout)];
        let made = unsafe { functions.create_compute_pipelines(vk::PipelineCache::null(), &description, None) };
        unsafe { functions.destroy_shader_module(code, None) };
        let made =
            made.map_err(|(_, result)| module.kernel.refuse(format_args!("cannot be loaded: {}", failed(result))))?;
        Ok(*module.pipelines.entry(key).or_insert(made[0]))
    }
}

type Place = (vk::Buffer, u64);

impl State {
    fn copy(&mut self, to: Place, from: Place, bytes: usize) -> Result<(), DriverError> {
        let region = [vk::BufferCopy { src_offset: from.1, dst_offset: to.1, size: bytes as u64 }];
        unsafe { self.queue.timeline.functions.cmd_copy_buffer(self.queue.next(false)?, from.0, to.0, &region) };
        Ok(())
    }

    /// Takes the next part of the staging buffer. When that is used up, it waits until all of it is free.
    fn stage(&mut self, bytes: usize) -> Result<(Place, *mut u8), DriverError> {
        if self.staged + bytes > STAGING_BYTES {
            self.queue.wait()?;
            self.staged = 0;
        }
        let offset = self.staged;
        self.staged += bytes;
        Ok(((self.staging.handle, offset as u64), (self.staging.host_address + offset) as *mut u8))
    }

    unsafe fn upload(&mut self, to: u64, from: *const u8, bytes: usize) -> Result<(), DriverError> {
        let (buffer, offset) = self.heap.locate(to, bytes)?;
        if (1..=MOST_INLINE_BYTES).contains(&bytes) && (offset | bytes as u64).is_multiple_of(4) {
            let update = self.queue.timeline.functions.fp_v1_0().cmd_update_buffer;
            unsafe { update(self.queue.next(false)?, buffer, offset, bytes as u64, from.cast()) };
            return Ok(());
        }
        for done in (0..bytes).step_by(STAGING_BYTES / 4) {
            let length = (bytes - done).min(STAGING_BYTES / 4);
            let (staged, mapped) = self.stage(length)?;
            unsafe { mapped.copy_from_nonoverlapping(from.add(done), length) };
            self.copy((buffer, offset + done as u64), staged, length)?;
            self.queue.submit_if_due()?;
        }
        Ok(())
    }

    unsafe fn download(&mut self, to: *mut u8, from: u64, bytes: usize) -> Result<(), DriverError> {
        let (buffer, offset) = self.heap.locate(from, bytes)?;
        for done in (0..bytes).step_by(STAGING_BYTES) {
            let length = (bytes - done).min(STAGING_BYTES);
            let (staged, mapped) = self.stage(length)?;
            self.copy(staged, (buffer, offset + done as u64), length)?;
            self.queue.wait()?;
            unsafe { to.add(done).copy_from_nonoverlapping(mapped, length) };
            self.staged = 0;
        }
        Ok(())
    }

    /// The command fills whole words, so the bytes at either end are copied.
    fn fill(&mut self, to: u64, value: u8, bytes: usize) -> Result<(), DriverError> {
        let (buffer, offset) = self.heap.locate(to, bytes)?;
        let head = (offset.wrapping_neg() as usize % 4).min(bytes);
        let (body, word) = ((bytes - head) & !3, [value; 4]);
        unsafe { self.upload(to, word.as_ptr(), head) }?;
        if body > 0 {
            let (functions, commands) = (self.queue.timeline.functions, self.queue.next(false)?);
            unsafe {
                functions.cmd_fill_buffer(commands, buffer, offset + head as u64, body as u64, u32::from_le_bytes(word))
            };
        }
        unsafe { self.upload(to + (head + body) as u64, word.as_ptr(), bytes - head - body) }
    }
}

impl Device for Gpu {
    fn about(&self) -> &About {
        &self.about
    }

    fn mailbox(&self) -> &Mailbox {
        &self.mailbox
    }

    fn allocate(&self, bytes: usize) -> Result<u64, DriverError> {
        let State { queue, heap, .. } = &mut *lock(&self.state);
        heap.allocate(queue, self.adapter, bytes)
    }

    fn free(&self, address: u64) -> Result<(), DriverError> {
        let State { queue, heap, .. } = &mut *lock(&self.state);
        heap.free(queue, self.adapter, address)
    }

    unsafe fn upload(&self, to: u64, from: *const u8, bytes: usize) -> Result<(), DriverError> {
        self.enqueue(|state| unsafe { state.upload(to, from, bytes) })
    }

    unsafe fn download(&self, to: *mut u8, from: u64, bytes: usize) -> Result<(), DriverError> {
        unsafe { lock(&self.state).download(to, from, bytes) }
    }

    fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<(), DriverError> {
        self.enqueue(|state| state.copy(state.heap.locate(to, bytes)?, state.heap.locate(from, bytes)?, bytes))
    }

    fn fill(&self, to: u64, value: u8, bytes: usize) -> Result<(), DriverError> {
        self.enqueue(|state| state.fill(to, value, bytes))
    }

    fn load(&self, kernel: &'static Kernel, code: &'static Code) -> Result<(usize, u64), DriverError> {
        const HEADER_WORDS: usize = 5;
        const OP_CAPABILITY: u32 = 2 << 16 | 17;
        let damaged = || kernel.refuse("has damaged code; build it again");
        let shader = code.shader.as_ref().ok_or_else(damaged)?;
        let (spirv, data) = code.image.split_at_checked(shader.module_bytes).ok_or_else(damaged)?;
        let spirv = Vec::from_iter(spirv.as_chunks().0.iter().copied().map(u32::from_le_bytes));
        let instructions = spirv.get(HEADER_WORDS..).ok_or_else(damaged)?.as_chunks::<2>().0;
        for [_, declared] in instructions.iter().take_while(|[instruction, _]| *instruction == OP_CAPABILITY) {
            let is_lacking =
                |(number, name): &&(u32, &str)| number == declared && !self.adapter.features.contains(name);
            if let Some((_, name)) = CAPABILITIES.iter().find(is_lacking) {
                return Err(kernel.refuse(format_args!("needs {name}, which {} lacks", self.about.name)));
            }
        }
        let (segment, mut data) = (self.allocate(data.len())?, data.to_vec());
        for &offset in &shader.relocations {
            let word = data.get_mut(offset..).and_then(<[u8]>::first_chunk_mut).ok_or_else(damaged)?;
            *word = u64::from_le_bytes(*word).wrapping_add(segment).to_le_bytes();
        }
        unsafe { self.upload(segment, data.as_ptr(), data.len()) }?;
        let modules = &mut lock(&self.state).modules;
        modules.push(Module { kernel, shader, spirv, segment, pipelines: BTreeMap::new() });
        Ok((modules.len() - 1, segment))
    }

    fn prepare(&self, function: usize, shape: &Shape) -> Result<(), DriverError> {
        self.pipeline(&mut lock(&self.state).modules[function], shape).map(drop)
    }

    unsafe fn launch(&self, function: usize, shape: &Shape, packed: &Packed) -> Result<(), DriverError> {
        self.enqueue(|state| {
            let pipeline = self.pipeline(&mut state.modules[function], shape)?;
            let Module { kernel, shader, segment, .. } = state.modules[function];
            // Arguments may have padding, which Rust must not read as a number.
            let mut pushed = [MaybeUninit::new(segment); 32];
            for (word, &index) in pushed[2..].iter_mut().zip(&shader.words) {
                *word = unsafe { packed.at(8 * index).cast::<MaybeUninit<u64>>().read() };
            }
            if shader.is_indirect {
                unsafe { state.upload(self.arguments, packed.at(0), (kernel.limits_offset + 24).next_multiple_of(8)) }?;
                pushed[2].write(self.arguments);
            }
            let bytes = 16 + 8 * if shader.is_indirect { 1 } else { shader.words.len() as u32 };
            let (functions, commands, [x, y, z]) = (self.timeline.functions, state.queue.next(true)?, shape.grid);
            let most = self.adapter.properties.limits.max_compute_work_group_count[0];
            unsafe { functions.cmd_bind_pipeline(commands, vk::PipelineBindPoint::COMPUTE, pipeline) };
            for first in (0..x).step_by(most as usize) {
                pushed[1].write(u64::from(first) << 32 | u64::from(x));
                unsafe {
                    (functions.fp_v1_0().cmd_push_constants)(
                        commands,
                        self.layout,
                        COMPUTE,
                        0,
                        bytes,
                        pushed.as_ptr().cast(),
                    )
                };
                unsafe { functions.cmd_dispatch(commands, most.min(x - first), y, z) };
            }
            Ok(())
        })
    }

    fn mark(&'static self, is_timed: bool) -> Result<Box<dyn Mark>, DriverError> {
        let (queue, functions) = (&mut lock(&self.state).queue, self.timeline.functions);
        let mut clock = None;
        if is_timed && self.adapter.has_timestamps {
            let description = vk::QueryPoolCreateInfo::default().query_type(vk::QueryType::TIMESTAMP).query_count(1);
            let commands = queue.next(false)?;
            let pool = *clock.insert(unsafe { functions.create_query_pool(&description, None) }.map_err(failed)?);
            unsafe { functions.cmd_reset_query_pool(commands, pool, 0, 1) };
            unsafe { functions.cmd_write_timestamp(commands, vk::PipelineStageFlags::BOTTOM_OF_PIPE, pool, 0) };
        }
        Ok(Box::new(Submission { gpu: self, serial: queue.submit()?, clock }))
    }

    fn collect(&self) -> Result<(), DriverError> {
        self.mailbox.show_prints();
        if !self.mailbox.has_panic() && !self.mailbox.is_filling() {
            return Ok(());
        }
        let (state, mut counters) = (&mut *lock(&self.state), [0u64; 3]);
        let waited = unsafe { state.download(counters.as_mut_ptr().cast(), self.mailbox.counters, COUNTER_BYTES) };
        let panic = self.mailbox.panic();
        if waited.is_ok() {
            self.mailbox.empty(counters);
            state.fill(self.mailbox.counters, 0, COUNTER_BYTES)?;
            state.queue.submit()?;
        }
        panic.map_or(waited, |panic| Err(panic.into()))
    }
}

struct Submission {
    gpu: &'static Gpu,
    serial: u64,
    clock: Option<vk::QueryPool>,
}

impl Mark for Submission {
    fn is_reached(&self) -> Result<bool, DriverError> {
        Ok(self.gpu.timeline.reached().map_err(failed)? >= self.serial)
    }

    fn wait(&self) -> Result<(), DriverError> {
        self.gpu.timeline.wait(self.serial).map_err(failed)
    }

    fn nanoseconds(&self) -> Result<Option<f64>, DriverError> {
        let (Some(pool), mut ticks) = (self.clock, [0u64]) else { return Ok(None) };
        self.wait()?;
        let flags = vk::QueryResultFlags::TYPE_64 | vk::QueryResultFlags::WAIT;
        unsafe { self.gpu.timeline.functions.get_query_pool_results(pool, 0, &mut ticks, flags) }.map_err(failed)?;
        Ok(Some(ticks[0] as f64 * f64::from(self.gpu.adapter.properties.limits.timestamp_period)))
    }
}

impl std::fmt::Debug for Submission {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "submission {}", self.serial)
    }
}

impl Drop for Submission {
    fn drop(&mut self) {
        if let Some(pool) = self.clock.filter(|_| self.wait().is_ok()) {
            unsafe { self.gpu.timeline.functions.destroy_query_pool(pool, None) };
        }
    }
}
