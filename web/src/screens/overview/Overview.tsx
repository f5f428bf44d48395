import { useFeed } from "../../api";
import { Loaded, Page, Stat } from "../../components";

export function Overview() {
  const feed = useFeed<{ name: string; available: number }[]>("/api/pools");
  return (
    <Page title="Overview">
      <Loaded feed={feed}>{(pools) => pools.map((pool) => <Stat key={pool.name} label={pool.name} value={pool.available} />)}</Loaded>
    </Page>
  );
}
