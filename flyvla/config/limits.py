"""Upper limits of recipe settings, so that a mistyped size is rejected before it exhausts memory or time."""

MAX_BATCH_SIZE = 65_536
MAX_STEPS = 10_000_000
MAX_EPOCHS = 100_000
MAX_EPISODES = 1_000_000
MAX_QUESTIONS = 10_000_000
MAX_HORIZON = 1024
