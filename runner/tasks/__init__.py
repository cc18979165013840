"""What is learned: a file per task. docs/own-task.md shows how to add one."""

from runner.tasks.base import Score, Task

__all__ = ["Score", "Task"]
