/**
 * Joins a Go program to the SIMD kernels, and returns its instance, ready for go.run.
 * Each needs something of the other: the kernels work on the program's memory, and the program
 * calls them. So the program's imports are functions that learn their targets afterwards.
 */
export async function link(go, program, kernels) {
  const zq = {};
  const binders = WebAssembly.Module.exports(kernels).map(({ name }) => {
    let kernel;
    zq[name] = (a, b, c, d, e, f, g, h) => kernel(a, b, c, d, e, f, g, h);
    return (exports) => (kernel = exports[name]);
  });
  const instance = await WebAssembly.instantiate(program, { ...go.importObject, zq });
  const { exports } = await WebAssembly.instantiate(kernels, { go: { mem: instance.exports.mem } });
  for (const bind of binders) bind(exports);
  return instance;
}
