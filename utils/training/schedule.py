"""What happens at which step: the learning rate, and when to log, save and validate."""

from utils.options import SCHEDULES, Options


class Schedule:
    """Steps count from 1."""

    def __init__(self, options: Options, steps_per_epoch: int) -> None:
        self._shape, self.steps_per_epoch = SCHEDULES[options.schedule], steps_per_epoch
        self.warmup_steps = options.warmup_steps or round(options.warmup_epochs * steps_per_epoch)
        self._drops = [round(epoch * steps_per_epoch) for epoch in options.lr_drops]  # the last step before each
        self.total_steps = options.num_epochs * steps_per_epoch
        self.last_step = self.total_steps if options.max_steps is None else min(options.max_steps, self.total_steps)

    def lr_factor(self, step: int) -> float:
        """The step's learning rate, as a share of the peak."""
        step = min(step, self.total_steps)
        dropped = 0.1 ** sum(step > last for last in self._drops)
        if step <= self.warmup_steps:
            return dropped * step / self.warmup_steps
        return dropped * self._shape((step - 1 - self.warmup_steps) / (self.total_steps - self.warmup_steps))

    def is_due(self, step: int, every: int) -> bool:
        """Every so many steps, or each epoch for 0; and at the last step."""
        return step % (every or self.steps_per_epoch) == 0 or step == self.last_step
