// The file system that the Go program sees: one file to read, in the calls of Node.js that Go makes.

/** Returns the file's path. It needs the stand-ins of wasm_exec.js, whose output it keeps. */
export function mount(blob) {
  const path = "/model.gguf";
  const missing = () => Object.assign(new Error("no such file"), { code: "ENOENT" });
  const zeros = Object.fromEntries("dev ino nlink uid gid rdev blksize blocks atimeMs mtimeMs ctimeMs".split(" ").map((key) => [key, 0]));
  const status = { ...zeros, mode: 0o100444, size: blob.size, isDirectory: () => false };
  const stat = (name, done) => (name === path ? done(null, status) : done(missing()));
  const positions = []; // by descriptor, from 3
  Object.assign(globalThis.fs, {
    stat,
    lstat: stat,
    fstat: (_, done) => done(null, status),
    open: (name, _flags, _mode, done) => (name === path ? done(null, 2 + positions.push(0)) : done(missing())),
    close: (_, done) => done(null),
    async read(descriptor, buffer, offset, length, position, done) {
      const start = position ?? positions[descriptor - 3];
      let count = 0;
      try {
        for (const reader = blob.slice(start, start + length).stream().getReader(); ; ) {
          const { value } = await reader.read();
          if (!value) break;
          buffer.set(value, offset + count);
          count += value.length;
        }
      } catch (error) {
        return done(Object.assign(new Error(error.message), { code: "EIO" }));
      }
      if (position === null) positions[descriptor - 3] += count;
      done(null, count);
    },
  });
  return path;
}
