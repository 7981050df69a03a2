//! Plans, device profiles and recordings.

use crate::support::Sandbox;

#[test]
fn a_plan_and_a_device_profile() {
    let plan = include_str!("../../../../../assets/formats/version-1.plan.ron");
    let device = include_str!("../../../../../assets/formats/version-2.device.ron");
    let row = "(read_kib: 4.0, core_us: 1.0),";
    let sandbox = Sandbox::new();
    for (flag, name, sound, list, entry) in [
        ("--plan", "Plan", plan, "hot_set: [", "\"\","),
        ("--device", "DeviceProfile", device, "read_costs: [", row),
    ] {
        let refuses = |words| {
            let outcome = sandbox.capped(&format!("run granite.gguf -p Hi {flag} f.ron"));
            outcome.assert_refused(1, &["f.ron", words]);
        };
        sandbox.write_huge("f.ron", sound.as_bytes());
        refuses("over 1 MiB");
        sandbox.write("f.ron", sound.replace(list, &(list.to_owned() + &entry.repeat(1025))));
        refuses("more than 1024 entries");
        for bracket in ["[", "(", "(a:", "Some(", "{"] {
            sandbox.write("f.ron", format!("{name}(version: 1, name: {}", bracket.repeat(20_000)));
            refuses("recursion limit");
        }
    }
}

#[test]
fn the_model_of_a_recording() {
    let sandbox = Sandbox::new();
    for (shape, words) in [
        ("n_layer=1025 n_expert=1", "more than 1024 layers"),
        ("n_layer=1 n_expert=4000000000", "more than 262144 clusters"),
    ] {
        let preamble = format!("# route_trace v1\n# model=m arch=a {shape} n_expert_used=1\n");
        sandbox.write("r.csv", preamble + "turn,phase,step,layer,slot,expert,weight\n");
        sandbox.capped("replay r.csv --cache 1MiB").assert_refused(1, &["r.csv", words]);
    }
}
