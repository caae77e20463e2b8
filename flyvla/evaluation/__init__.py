"""Policy evaluation: closed-loop rollouts and their controls, open-loop errors, VQA metrics and reports."""
