export interface ClusterInfo {
  name: string;
  ready: boolean;
  version?: string;
  links?: number;
  resources?: number;
  resourcesSynced?: number;
  lagSeconds?: number;
  problem?: string;
}

export interface ReplicaInfo {
  service: string;
  instance: string;
  version: string;
  role: string;
  shard?: string;
  ready: boolean;
  cachedObjects: number;
  queued: number;
  retries: number;
  problems: string[];
}

export interface OffloadingInfo {
  namespace: string;
  phase: string;
  strategy: string;
  remoteNamespace?: string;
  clusters: string[];
  problems: string[];
}

export interface FleetStatus {
  clusters: ClusterInfo[];
  replicas: ReplicaInfo[];
  absent: string[];
  offloadings: OffloadingInfo[];
}
