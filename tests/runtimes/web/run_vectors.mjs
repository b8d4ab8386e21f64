// Runs the page's processing on each case of processing.json, replaying the recorded model outputs.
// Usage: node run_vectors.mjs VECTORS_DIRECTORY
import { readFileSync, writeFileSync } from "node:fs";
import { Task } from "../../../runtimes/web/static/demo/tasks.js";

process.chdir(process.argv[2]);
for (const { model, path, width, height, exif } of JSON.parse(readFileSync("processing.json"))) {
  const info = JSON.parse(readFileSync(`${model}/info.json`));
  const outputs = new Float32Array(Uint8Array.from(readFileSync(`${path}.output`)).buffer);
  const outputLength = info.outputs[0].shape.reduce((size, side) => size * side);
  const size = exif >= 5 ? { width: height, height: width } : { width, height };
  const inputs = [];
  const result = await new Task(info).predict({ data: readFileSync(`${path}.upright`), ...size }, (input) => {
    inputs.push(Buffer.from(input.slice().buffer));
    return outputs.slice((inputs.length - 1) * outputLength, inputs.length * outputLength);
  });
  writeFileSync(`${path}.actual_input`, Buffer.concat(inputs));
  writeFileSync(`${path}.actual`, Float32Array.from(result.scores ?? result.mask));
}
