"""Running a job: its plan, the loop, where it computes, and what is new in an input."""
