//! A device's one queue, whose commands go to the driver in batches. `runtime/vulkan/queue.py` says when.

use super::adapter::failed;
use crate::host::error::DriverError;
use ash::prelude::VkResult;
use ash::vk::{self, AccessFlags as Access, PipelineStageFlags as Stage};
use std::collections::VecDeque;
use std::time::{Duration, Instant};

pub const BETWEEN_SUBMISSIONS: Duration = Duration::from_micros(500);
const MOST_IN_FLIGHT: usize = 64;
/// How long a wait for a GPU polls before it sleeps.
const POLLING: Duration = Duration::from_millis(10);

/// A semaphore that counts the submissions that have ended. Waiting on it needs no lock.
#[derive(Clone, Copy)]
pub struct Timeline {
    pub functions: &'static ash::Device,
    semaphore: vk::Semaphore,
    /// A software driver needs the core that polling would take.
    polls: bool,
}

impl Timeline {
    pub fn reached(self) -> VkResult<u64> {
        unsafe { self.functions.get_semaphore_counter_value(self.semaphore) }
    }

    pub fn wait(self, serial: u64) -> VkResult<()> {
        let started = Instant::now();
        while self.polls && started.elapsed() < POLLING {
            if self.reached()? >= serial {
                return Ok(());
            }
        }
        let (semaphores, values) = ([self.semaphore], [serial]);
        let description = vk::SemaphoreWaitInfo::default().semaphores(&semaphores).values(&values);
        unsafe { self.functions.wait_semaphores(&description, u64::MAX) }
    }
}

pub struct Queue {
    pub timeline: Timeline,
    handle: vk::Queue,
    pool: vk::CommandPool,
    open: Option<vk::CommandBuffer>,
    /// The command buffers that have been submitted, oldest first. The last has the number `serial`.
    submitted: VecDeque<vk::CommandBuffer>,
    serial: u64,
    last_was_launch: bool,
    due: Instant,
    /// What lost the device or some of its work. Every later use gives it.
    failure: Option<vk::Result>,
}

impl Queue {
    pub fn new(functions: &'static ash::Device, family: u32, polls: bool) -> VkResult<Self> {
        let resettable = vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER;
        let pool = vk::CommandPoolCreateInfo::default().flags(resettable).queue_family_index(family);
        let mut counting = vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let semaphore =
            unsafe { functions.create_semaphore(&vk::SemaphoreCreateInfo::default().push_next(&mut counting), None) }?;
        Ok(Self {
            timeline: Timeline { functions, semaphore, polls },
            handle: unsafe { functions.get_device_queue(family, 0) },
            pool: unsafe { functions.create_command_pool(&pool, None) }?,
            open: None,
            submitted: VecDeque::new(),
            serial: 0,
            last_was_launch: false,
            due: Instant::now(),
            failure: None,
        })
    }

    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    /// Gives the command buffer for one more command, which will run after all earlier ones.
    pub fn next(&mut self, is_launch: bool) -> Result<vk::CommandBuffer, DriverError> {
        let only_launches = std::mem::replace(&mut self.last_was_launch, is_launch) && is_launch;
        let commands = match self.open {
            Some(commands) => commands,
            None => self.guarded(Self::begin)?,
        };
        let (stages, writes, reads) = match only_launches {
            true => (Stage::COMPUTE_SHADER, Access::SHADER_WRITE, Access::SHADER_READ),
            false => (ANY_STAGE, ANY_WRITE, Access::SHADER_READ | Access::TRANSFER_READ),
        };
        self.barrier(commands, (stages, writes), (stages, writes | reads));
        Ok(commands)
    }

    fn barrier(&self, commands: vk::CommandBuffer, before: (Stage, Access), after: (Stage, Access)) {
        let memory = [vk::MemoryBarrier::default().src_access_mask(before.1).dst_access_mask(after.1)];
        let (functions, no_flags) = (self.timeline.functions, vk::DependencyFlags::empty());
        unsafe { functions.cmd_pipeline_barrier(commands, before.0, after.0, no_flags, &memory, &[], &[]) };
    }

    fn begin(&mut self) -> VkResult<vk::CommandBuffer> {
        let (functions, oldest) = (self.timeline.functions, self.serial + 1 - self.submitted.len() as u64);
        if self.submitted.len() == MOST_IN_FLIGHT {
            self.timeline.wait(oldest)?;
        }
        let has_ended = self.timeline.reached()? >= oldest;
        let commands = match self.submitted.pop_front_if(|_| has_ended) {
            Some(commands) => commands,
            None => {
                let description =
                    vk::CommandBufferAllocateInfo::default().command_pool(self.pool).command_buffer_count(1);
                unsafe { functions.allocate_command_buffers(&description) }?[0]
            }
        };
        let once = vk::CommandBufferBeginInfo::default().flags(vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT);
        unsafe { functions.begin_command_buffer(commands, &once) }?;
        Ok(*self.open.insert(commands))
    }

    pub fn submit_if_due(&mut self) -> Result<(), DriverError> {
        if Instant::now() > self.due { self.submit().map(drop) } else { Ok(()) }
    }

    /// Hands the driver all that has been enqueued, and gives the serial number that marks its end.
    pub fn submit(&mut self) -> Result<u64, DriverError> {
        self.guarded(|queue| {
            let Some(commands) = queue.open.take() else { return Ok(queue.serial) };
            queue.barrier(commands, (ANY_STAGE, ANY_WRITE), (Stage::HOST, Access::HOST_READ));
            let Timeline { functions, semaphore, .. } = queue.timeline;
            unsafe { functions.end_command_buffer(commands) }?;
            let (batch, semaphores, values) = ([commands], [semaphore], [queue.serial + 1]);
            let mut counted = vk::TimelineSemaphoreSubmitInfo::default().signal_semaphore_values(&values);
            let submission = vk::SubmitInfo::default().command_buffers(&batch).signal_semaphores(&semaphores);
            unsafe { functions.queue_submit(queue.handle, &[submission.push_next(&mut counted)], vk::Fence::null()) }?;
            queue.submitted.push_back(commands);
            (queue.serial, queue.due) = (values[0], Instant::now() + BETWEEN_SUBMISSIONS);
            Ok(queue.serial)
        })
    }

    pub fn wait(&mut self) -> Result<(), DriverError> {
        let serial = self.submit()?;
        self.guarded(|queue| queue.timeline.wait(serial))
    }

    fn guarded<T>(&mut self, work: impl FnOnce(&mut Self) -> VkResult<T>) -> Result<T, DriverError> {
        let done = self.failure.map_or_else(|| work(self), Err);
        done.map_err(|result| failed(*self.failure.insert(result)))
    }
}

const ANY_STAGE: Stage = Stage::from_raw(Stage::COMPUTE_SHADER.as_raw() | Stage::TRANSFER.as_raw());
const ANY_WRITE: Access = Access::from_raw(Access::SHADER_WRITE.as_raw() | Access::TRANSFER_WRITE.as_raw());
