# `make run` builds and runs both programs. It needs rutile and nvcc.

ARCH ?= sm_90
BUILD ?= build
RUTILE ?= rutile
NVCC ?= nvcc
NVCCFLAGS ?= -O2

all: $(BUILD)/launch $(BUILD)/simulate

run: all
	$(BUILD)/launch
	$(BUILD)/simulate

$(BUILD)/kernels.h: kernels.rs
	$(RUTILE) build $< --emit header,ptx,cubin --arch $(ARCH) -o $(BUILD)

$(BUILD)/launch: launch.cpp $(BUILD)/kernels.h
	$(NVCC) $(NVCCFLAGS) -I$(BUILD) $< $(LDFLAGS) -lcuda -o $@

$(BUILD)/physics.h: physics.rs
	$(RUTILE) build $< --export fall --export bounce --arch $(ARCH) -o $(BUILD)

$(BUILD)/simulate: simulate.cu $(BUILD)/physics.h
	$(NVCC) $(NVCCFLAGS) -arch=$(ARCH) -dc $(BUILD)/physics_device.ptx -o $(BUILD)/physics.o
	$(NVCC) $(NVCCFLAGS) -arch=$(ARCH) -rdc=true -I$(BUILD) $< $(BUILD)/physics.o $(LDFLAGS) -o $@

.PHONY: all run
