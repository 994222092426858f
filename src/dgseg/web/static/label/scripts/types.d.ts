// The server's JSON documents, and the page's own records.

export type Point = [x: number, y: number];
export type Colour = [red: number, green: number, blue: number];
export type Tool = "select" | "brush" | "eraser" | "polygon" | "line" | "pan";
/** Sorted row-major pixel indices: `[start, end, start, end, ...]`, with exclusive ends. */
export type Region = number[];

export interface Size {
  width: number;
  height: number;
}

export interface ImageInfo {
  id: string;
  name: string;
  state: "unlabelled" | "partial" | "complete" | "corrupt";
  is_test: boolean;
  revision: number;
  labelled_fraction: number;
  accuracy: number | null;
  error: string | null;
}

export interface Project {
  id: string;
  server_id: string;
  name: string;
  cursor: number;
  images: ImageInfo[];
}

export interface TrainingStatus {
  state: "idle" | "running" | "cancelled" | "failed" | "finished";
  task: string;
  completed: number;
  total: number;
  remaining_seconds: number | null;
  warnings: string[];
  error: string | null;
}

export interface Status {
  cursor: number;
  images: ImageInfo[];
  classes: { name: string; colour: Colour; pixel_count: number }[];
  sam: "disabled" | "idle" | "loading" | "ready" | "failed";
  sam_error: string | null;
  model: "idle" | "loading" | "ready" | "failed";
  model_error: string | null;
  model_revision: number;
  is_refitting: boolean;
  is_embedding_ready: boolean;
  is_prediction_ready: boolean;
  undo_count: number;
  redo_count: number;
  training: TrainingStatus;
}

export interface ModelSummary {
  accuracy_history: [imageId: string, accuracy: number][];
  run_name: string | null;
  commands: { title: string; text: string }[];
  test_scores: {
    metric: string;
    image_count: number;
    score: number;
    interval: [number, number] | null;
    gain: number | null;
    gain_interval: [number, number] | null;
  } | null;
}

export interface Proposal {
  source: "sam" | "model" | "shape";
  region: Region;
}

export type EditBody =
  { kind: "paint"; region: Region; class_index: number | null } | { kind: "accept"; prediction_id: string };

export interface Edit {
  /** Starts with the time, so that identifiers sort in the order of the edits. */
  id: string;
  serverId: string;
  imageId: string;
  body: EditBody;
}

export interface Prediction {
  id: string;
  mask: Uint8Array;
}

export interface OpenImage extends Size {
  id: string;
  element: HTMLImageElement;
  /** The stored labels at `revision`, with the unsaved edits painted on them. */
  labels: Uint8Array;
  /** Incremented whenever `labels` changes. */
  paintCount: number;
  revision: number;
  prediction: Prediction | null;
  /** The model revision for which `prediction` was last requested. */
  modelRevision: number | null;
}

/** The clicks of the select, polygon or line tool, and the regions that they give, before one is applied. */
export interface Draft {
  points: { position: Point; isNegative: boolean }[];
  proposals: Proposal[];
  proposalIndex: number;
  /** Settles when `proposals` matches `points`. */
  pendingRequest: Promise<void> | null;
  /** The net number of proposals that the user has cycled through since `pendingRequest` was sent. */
  pendingStepCount: number;
  isWaitingForSam: boolean;
  tracedSegments: Map<string, Region>;
}

export interface Command {
  title: string;
  /** Values of `KeyboardEvent.key` in lower case, after "mod+" for Ctrl or Cmd, and then "shift+". */
  keys: string[];
  run: () => unknown;
  isEnabled?: () => boolean;
  /** Dims the button, but `run` is still called: for conditions on state that may lag behind the input. */
  isDimmed?: () => boolean;
  isActive?: () => boolean;
}
