PYTHON ?= python3
VENV ?= .venv
ARGS ?=
ROWS ?=

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
LEROBOT := $(VENV)/lerobot/.installed
RECIPES := $(basename $(notdir $(wildcard recipes/*.yaml)))

.PHONY: help install test lint format bench ablation memory-ablation reasoning-ablation rl-gain long-flight long-episodes cameras full-size gpu-memory export-size installed rehearsal large-set official-clients $(RECIPES)

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  %-19s %s\n", $$1, $$2}' Makefile
	@echo 'Recipes. Each trains, evaluates and exports to runs/NAME, and takes ARGS="KEY=VALUE ...":'
	@for name in $(RECIPES); do printf '  %-19s %s\n' $$name "$$(sed -n '1s/^# //p' recipes/$$name.yaml)"; done

install: $(INSTALLED) ## Create .venv with the pinned versions

test: $(INSTALLED) ## Run the tests, on up to four cores
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist worksteal $(ARGS)

lint: $(INSTALLED) ## Check formatting, lint rules and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p flyvla

format: $(INSTALLED) ## Fix lint errors and format the code
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

bench: $(INSTALLED) $(if $(ROWS),$(if $(findstring lerobot,$(ROWS)),$(LEROBOT)),$(LEROBOT)) ## Benchmark against transformers, trl and LeRobot. ROWS="step sft" selects rows
	$(BIN)/python -m benchmarks.speed $(ROWS) --lerobot $(VENV)/lerobot/bin/python $(ARGS)

ablation: memory-ablation reasoning-ablation ## Run both papers' ablations in the city. Rerun to resume

memory-ablation: $(INSTALLED) ## Train and evaluate the variants of OpenFlyV2's Table 1
	$(BIN)/python benchmarks/ablation.py $(ARGS)

reasoning-ablation: $(INSTALLED) ## Train and evaluate the variants of FreeFly-Thinking's Table 2
	$(BIN)/python benchmarks/reasoning_ablation.py $(ARGS)

rl-gain: $(INSTALLED) ## Compare flow RL with more SFT, starting from the openflyv2-nano policy. Rerun to resume
	$(BIN)/python benchmarks/rl_gain.py $(ARGS)

long-flight: $(INSTALLED) ## Measure tokens and latency over 2,000 steps, with past frames and with event memory
	$(BIN)/python benchmarks/long_flight.py $(ARGS)

long-episodes: $(INSTALLED) ## Time one epoch on flight logs of 1,800 and 18,000 rows
	$(BIN)/python benchmarks/long_episodes.py $(ARGS)

cameras: $(INSTALLED) ## Evaluate the demo policy with 16:9 and 4:3 cameras, against its training camera
	$(BIN)/python benchmarks/cameras.py $(ARGS)

full-size: $(INSTALLED) ## Run optimizer steps of openflyv2 at batch size 1, without saving. Needs ARGS="data.root=..."
	$(BIN)/python benchmarks/full_size.py openflyv2 $(ARGS)

gpu-memory: $(INSTALLED) ## Estimate the GPU memory of the papers' recipes, without a GPU
	$(BIN)/python benchmarks/gpu_memory.py

installed: $(INSTALLED) ## Install from a wheel and from git into clean environments, and run a short demo in each
	$(BIN)/python benchmarks/installed.py $(ARGS)

export-size: $(INSTALLED) ## Export a recipe's policy with random weights, and build its engines. Needs ARGS="RECIPE ..."
	$(BIN)/python benchmarks/export_size.py $(ARGS)

rehearsal: $(INSTALLED) ## Run a bundle against a simulated MAVLink vehicle, with fault injection
	$(BIN)/python benchmarks/rehearsal.py $(ARGS)

large-set: $(INSTALLED) ## Time loading and statistics fitting for 10,000 and 100,000 synthetic OpenFly episodes
	$(BIN)/python benchmarks/large_set.py $(ARGS)

official-clients: $(INSTALLED) ## Capture the official simulator clients' requests as test fixtures
	$(BIN)/python benchmarks/official_clients.py

# These recipes are evaluated with their start policy as the baseline.
site $(filter %-rl,$(RECIPES)): START = $(or $(patsubst start=%,%,$(filter start=%,$(ARGS))),$(shell sed -n 's/^start: //p' recipes/$@.yaml))

$(RECIPES): $(INSTALLED)
	$(BIN)/flyvla train $@ $(ARGS) --out runs/$@
	$(BIN)/flyvla eval runs/$@/policy $(filter eval.% data.% questions.%,$(ARGS)) --out runs/$@/eval $(addprefix --baseline ,$(filter-out null,$(START)))
	$(BIN)/flyvla export runs/$@/policy --out runs/$@/bundle

$(INSTALLED): setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# LeRobot needs other torch and transformers versions. pip selects the newest release that supports $(PYTHON).
$(LEROBOT):
	$(PYTHON) -m venv $(VENV)/lerobot
	$(VENV)/lerobot/bin/python -m pip install --quiet 'lerobot[smolvla]>=0.4.4,<0.8'
	touch $@
