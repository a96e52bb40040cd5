export interface Progress {
  /** Bytes so far. */
  loaded: number;
  /** Bytes in all, or 0 if the server does not say. */
  total: number;
  /** The model was already in the cache. */
  cached: boolean;
}

export interface LoadOptions {
  onProgress?: (progress: Progress) => void;
  /** The system prompt. */
  system?: string;
  /** The most tokens in the conversation: by default 4096, or the model's own if that is less. */
  context?: number;
  /** false neither reads nor fills the cache. */
  cache?: boolean;
  signal?: AbortSignal;
}

/** An option that is left out is off, so by default the likeliest token is taken. */
export interface GenerateOptions {
  maxTokens?: number;
  temperature?: number;
  topK?: number;
  topP?: number;
  minP?: number;
  repeatPenalty?: number;
  seed?: number;
  /** Texts that end the answer, and are left out of it. */
  stop?: string[];
  /** Continues the prompt as it is, without the chat template or the conversation. */
  raw?: boolean;
  /** Leaves the model's reasoning in the answer, with its markers. */
  rawReasoning?: boolean;
  /** Takes what is left out from the model, and else from llama.cpp's defaults. */
  modelSampling?: boolean;
  signal?: AbortSignal;
}

/** One model and one conversation, in a worker. Calls run in the order in which they are made. */
export class EdgeModel {
  private constructor();
  /** source is a GGUF of at most 1.25 GB: a URL, a Blob or File, or in Node.js a path. */
  static load(source: string | URL | Blob, options?: LoadOptions): Promise<EdgeModel>;
  /** Removes all downloaded models from the cache. */
  static clearCache(): Promise<void>;
  /** Answers the next turn of the conversation. */
  generate(prompt: string, options?: GenerateOptions): Promise<string>;
  /** Gives the answer in pieces. Leaving the loop early stops it, and forgets the turn. */
  generate_stream(prompt: string, options?: GenerateOptions): AsyncGenerator<string, void>;
  /** Forgets all but the system prompt. */
  reset(): Promise<void>;
  /** The logits of the token after a text, apart from the conversation. */
  logits(text: string): Promise<Float32Array>;
  /** Ends the worker, and frees its memory. */
  close(): void;
}
