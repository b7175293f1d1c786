// The part of wasm.py that runs under Node. It reads one job as JSON, and prints each engine's time.
// For both engines a step takes a frame from JavaScript's arrays, carries the state, and gives arrays back.

const fs = require("fs");
const ort = require("onnxruntime-web");

const CHECKED_FRAMES = 5, WARM_UP_MS = 300, BURST_MS = 20, BURSTS = 25;

async function openOnnxruntime(job, feed) {
    ort.env.wasm.numThreads = 1;
    const session = await ort.InferenceSession.create(fs.readFileSync(job.onnx), { logSeverityLevel: 4 });
    const fed = { ...feed }, pairs = Object.entries(job.state);
    return async () => {
        const results = await session.run(fed);
        for (const [output, input] of pairs) fed[input] = results[output];
        return job.outputs.map(name => results[name].data);
    };
}

function openCellfuse(job, feed, lengths) {
    const wasm = new WebAssembly.Instance(new WebAssembly.Module(fs.readFileSync(job.wasm))).exports;
    const allocate = bytes => wasm.memory.grow(Math.ceil(bytes / 65536)) * 65536;
    const state = allocate(wasm.m_state_bytes()), workspace = allocate(wasm.m_workspace_bytes());
    const frame = job.inputs.map(name => feed[name].data);
    const counts = [...frame.map(x => x.length), ...lengths], addresses = counts.map(n => allocate(4 * n));
    const arrays = addresses.map((address, n) => new Float32Array(wasm.memory.buffer, address, counts[n]));
    const outputs = arrays.slice(frame.length);
    wasm.m_reset(state);
    return () => {
        frame.forEach((x, n) => arrays[n].set(x));
        if (wasm.m_step(state, workspace, ...addresses)) throw new Error("a step failed");
        return outputs.map(x => x.slice());
    };
}

// Microseconds a step.
async function burst(step, milliseconds) {
    const start = performance.now();
    let count = 0;
    for (; performance.now() - start < milliseconds; count++) await step();
    return (performance.now() - start) / count * 1000;
}

async function main() {
    const job = JSON.parse(fs.readFileSync(0)), feed = {};
    for (const [name, [type, values, shape]] of Object.entries(job.feed)) {
        feed[name] = new ort.Tensor(type, values, shape);
    }
    const steps = { onnxruntime: await openOnnxruntime(job, feed) };
    for (let frame = 0; frame < CHECKED_FRAMES; frame++) {
        const expected = await steps.onnxruntime();
        steps.cellfuse ??= openCellfuse(job, feed, expected.map(x => x.length));
        const isNear = (x, n) => x.every((y, k) => Math.abs(y - expected[n][k]) <= 1e-4 * (1 + Math.abs(y)));
        if (!steps.cellfuse().every(isNear)) throw new Error(`the engines disagree in frame ${frame}`);
    }
    const times = {};
    for (const [name, step] of Object.entries(steps)) times[name] = await burst(step, WARM_UP_MS);
    for (let round = 0; round < BURSTS; round++) {
        for (const [name, step] of Object.entries(steps)) {
            times[name] = Math.min(times[name], await burst(step, BURST_MS));
        }
    }
    console.log(JSON.stringify(times));
}

main();
