//! Which addresses are not on the public internet, after IANA's special-purpose registries.

use std::{
    net::{IpAddr, Ipv4Addr},
    sync::LazyLock,
};

use ipnet::IpNet;

static SPECIAL: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    let ranges = "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 \
                  192.0.2.0/24 192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3 \
                  ::/3 4000::/2 8000::/1 2001::/23 2001:db8::/32 3fff::/20";
    // Azure's host agent has a public address, and answers only from inside.
    ranges.split_whitespace().chain(["168.63.129.16/32"]).map(|range| range.parse().expect("a CIDR")).collect()
});

/// The IPv4 address that an IPv6 one carries, by mapping, NAT64 or 6to4; otherwise the address itself.
pub fn innermost(address: IpAddr) -> IpAddr {
    let IpAddr::V6(v6) = address else { return address };
    match v6.segments() {
        [0, 0, 0, 0, 0, 0xffff, a, b] | [0x64, 0xff9b, 0, 0, 0, 0, a, b] | [0x2002, a, b, ..] => {
            Ipv4Addr::from(u32::from(a) << 16 | u32::from(b)).into()
        }
        _ => address,
    }
}

pub fn is_private(address: IpAddr) -> bool {
    let address = innermost(address);
    SPECIAL.iter().any(|range| range.contains(&address))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_addresses_on_the_public_internet_are_public() {
        let private = "0.0.0.0 127.0.0.1 10.1.2.3 172.31.0.1 192.168.1.1 169.254.169.254 100.100.100.200 168.63.129.16 \
                       198.18.0.2 224.0.0.1 255.255.255.255 :: ::1 fe80::1 fd00:ec2::254 ff02::1 ::ffff:127.0.0.1 \
                       ::10.0.0.1 64:ff9b::a9fe:a9fe 64:ff9b:1::1 2002:c0a8:101::1 2001:0:1::1";
        let public = "1.1.1.1 172.32.0.1 100.128.0.1 2606:4700::1111 ::ffff:1.1.1.1 64:ff9b::101:101 2002:101:101::1";
        for (addresses, want) in [(private, true), (public, false)] {
            for address in addresses.split_whitespace() {
                assert_eq!(is_private(address.parse().unwrap()), want, "{address}");
            }
        }
    }
}
